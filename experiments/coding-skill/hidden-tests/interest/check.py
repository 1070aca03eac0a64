import unittest

from billing.money import late_interest


class Check(unittest.TestCase):
    def test_late_interest(self):
        self.assertEqual(late_interest(100000, 40), 1000)
        self.assertEqual(late_interest(9999, 30), 74)
        self.assertEqual(late_interest(5000, 0), 0)
