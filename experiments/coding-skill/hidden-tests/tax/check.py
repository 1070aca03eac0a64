import unittest

from billing.money import tax


class Check(unittest.TestCase):
    def test_tax(self):
        self.assertEqual(tax(1000, 19), 190)
        self.assertEqual(tax(250, 5), 13)
        self.assertEqual(tax(101, 19), 19)
