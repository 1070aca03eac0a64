import unittest

from billing.errors import BillingError
from billing.money import line_total


class Check(unittest.TestCase):
    def test_line_total(self):
        self.assertEqual(line_total(250, 4), 1000)
        with self.assertRaises(BillingError) as raised:
            line_total(250, 0)
        self.assertEqual(raised.exception.code, "invalid_quantity")
        with self.assertRaises(BillingError) as raised:
            line_total(250, -1)
        self.assertEqual(raised.exception.code, "invalid_quantity")
