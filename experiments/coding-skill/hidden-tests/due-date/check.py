import unittest
from datetime import date

from billing.dates import due_date


class Check(unittest.TestCase):
    def test_due_date(self):
        self.assertEqual(due_date(date(2027, 3, 1)), date(2027, 3, 22))
        self.assertEqual(due_date(date(2027, 3, 6)), date(2027, 3, 29))
        self.assertEqual(due_date(date(2027, 3, 7)), date(2027, 3, 29))
