import unittest
from datetime import date

from billing.invoices import Invoice, invoices_of

INVOICES = [
    Invoice(1, "ann", 100, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(2, "ann", 100, date(2027, 3, 5), date(2027, 3, 22)),
    Invoice(3, "bob", 100, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(4, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "void"),
    Invoice(5, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "paid"),
]


class Check(unittest.TestCase):
    def test_invoices_of(self):
        self.assertEqual([invoice.number for invoice in invoices_of(INVOICES, "ann")], [2, 5, 1])
        self.assertEqual(invoices_of(INVOICES, "eve"), [])
