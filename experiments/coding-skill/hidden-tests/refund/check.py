import unittest

from billing.money import refund


class Check(unittest.TestCase):
    def test_refund(self):
        self.assertEqual(refund(3000, 10, 30), 1000)
        self.assertEqual(refund(1000, 10, 30), 334)
        self.assertEqual(refund(1000, 0, 30), 0)
