import unittest

from billing.money import discount


class Check(unittest.TestCase):
    def test_discount(self):
        self.assertEqual(discount(1000, 10), 100)
        self.assertEqual(discount(1001, 10), 101)
        self.assertEqual(discount(999, 15), 150)
