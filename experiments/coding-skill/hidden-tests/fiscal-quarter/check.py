import unittest
from datetime import date

from billing.dates import fiscal_quarter


class Check(unittest.TestCase):
    def test_fiscal_quarter(self):
        self.assertEqual(fiscal_quarter(date(2027, 2, 1)), (2027, 1))
        self.assertEqual(fiscal_quarter(date(2027, 7, 31)), (2027, 2))
        self.assertEqual(fiscal_quarter(date(2027, 1, 31)), (2026, 4))
