import unittest
from datetime import date

from billing.errors import BillingError
from billing.invoices import Invoice, find_invoice

INVOICES = [
    Invoice(1, "ann", 100, date(2027, 3, 1), date(2027, 3, 22)),
    Invoice(2, "ann", 100, date(2027, 3, 1), date(2027, 3, 22), "void"),
]


class Check(unittest.TestCase):
    def test_find_invoice(self):
        self.assertEqual(find_invoice(INVOICES, 1), INVOICES[0])
        self.assertEqual(find_invoice(INVOICES, 2), INVOICES[1])
        with self.assertRaises(BillingError) as raised:
            find_invoice(INVOICES, 3)
        self.assertEqual(raised.exception.code, "invoice_not_found")
