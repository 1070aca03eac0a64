import unittest
from datetime import date

from billing.invoices import Invoice, is_overdue

INVOICES = [
    Invoice(1, "ann", 100, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(2, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "paid"),
]


class Check(unittest.TestCase):
    def test_is_overdue(self):
        self.assertFalse(is_overdue(INVOICES[0], date(2027, 3, 25)))
        self.assertTrue(is_overdue(INVOICES[0], date(2027, 3, 26)))
        self.assertFalse(is_overdue(INVOICES[1], date(2027, 5, 1)))
