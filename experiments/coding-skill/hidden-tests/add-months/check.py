import unittest
from datetime import date

from billing.dates import add_months


class Check(unittest.TestCase):
    def test_add_months(self):
        self.assertEqual(add_months(date(2027, 1, 31), 1), date(2027, 2, 28))
        self.assertEqual(add_months(date(2027, 11, 15), 3), date(2028, 2, 15))
