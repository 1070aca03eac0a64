import unittest
from datetime import date

from billing.invoices import Invoice
from billing.text import reminder_subject

INVOICES = [
    Invoice(731, "ann", 250000, date(2027, 3, 1), date(2027, 4, 2)),
]


class Check(unittest.TestCase):
    def test_reminder_subject(self):
        self.assertEqual(reminder_subject(INVOICES[0]), "INV-000731: EUR 2,500.00 due on 02 Apr 2027")
