import unittest
from datetime import date

from billing.invoices import Invoice, billed_between

INVOICES = [
    Invoice(1, "ann", 1, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(2, "ann", 20, date(2027, 3, 10), date(2027, 3, 22), "paid"),
    Invoice(3, "ann", 300, date(2027, 3, 5), date(2027, 3, 22), "void"),
    Invoice(4, "ann", 4000, date(2027, 3, 11), date(2027, 3, 22)),
]


class Check(unittest.TestCase):
    def test_billed_between(self):
        self.assertEqual(billed_between(INVOICES, date(2027, 3, 1), date(2027, 3, 10)), 21)
