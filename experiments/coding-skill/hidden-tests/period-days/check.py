import unittest
from datetime import date

from billing.dates import period_days


class Check(unittest.TestCase):
    def test_period_days(self):
        self.assertEqual(period_days(date(2027, 3, 1), date(2027, 3, 31)), 31)
        self.assertEqual(period_days(date(2027, 3, 1), date(2027, 3, 1)), 1)
