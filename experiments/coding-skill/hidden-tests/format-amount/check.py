import unittest

from billing.text import format_amount


class Check(unittest.TestCase):
    def test_format_amount(self):
        self.assertEqual(format_amount(123456789), "EUR 1,234,567.89")
        self.assertEqual(format_amount(5), "EUR 0.05")
        self.assertEqual(format_amount(-250), "(EUR 2.50)")
