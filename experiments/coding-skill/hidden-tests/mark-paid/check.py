import unittest
from datetime import date

from billing.errors import BillingError
from billing.invoices import Invoice, mark_paid

INVOICES = [
    Invoice(1, "ann", 100, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(2, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "paid"),
    Invoice(3, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "void"),
]


class Check(unittest.TestCase):
    def test_mark_paid(self):
        self.assertEqual(mark_paid(INVOICES[0]).status, "paid")
        with self.assertRaises(BillingError) as raised:
            mark_paid(INVOICES[1])
        self.assertEqual(raised.exception.code, "invoice_is_paid")
        with self.assertRaises(BillingError) as raised:
            mark_paid(INVOICES[2])
        self.assertEqual(raised.exception.code, "invoice_is_void")
