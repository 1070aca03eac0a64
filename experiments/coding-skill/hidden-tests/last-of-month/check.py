import unittest
from datetime import date

from billing.dates import last_of_month


class Check(unittest.TestCase):
    def test_last_of_month(self):
        self.assertEqual(last_of_month(date(2027, 12, 3)), date(2027, 12, 31))
        self.assertEqual(last_of_month(date(2028, 2, 1)), date(2028, 2, 29))
