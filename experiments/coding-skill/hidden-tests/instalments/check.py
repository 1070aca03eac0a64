import unittest

from billing.money import instalments


class Check(unittest.TestCase):
    def test_instalments(self):
        self.assertEqual(instalments(900, 3), [300, 300, 300])
        self.assertEqual(instalments(1001, 3), [333, 333, 335])
        self.assertEqual(instalments(5, 1), [5])
