import unittest

from billing.errors import BillingError
from billing.money import parse_amount


class Check(unittest.TestCase):
    def test_parse_amount(self):
        self.assertEqual(parse_amount("12"), 1200)
        self.assertEqual(parse_amount("12.5"), 1250)
        self.assertEqual(parse_amount("0.29"), 29)
        with self.assertRaises(BillingError) as raised:
            parse_amount("twelve")
        self.assertEqual(raised.exception.code, "invalid_text")
        with self.assertRaises(BillingError) as raised:
            parse_amount("1.234")
        self.assertEqual(raised.exception.code, "invalid_text")
