import unittest
from datetime import date

from billing.invoices import Invoice, extend

INVOICES = [
    Invoice(1, "ann", 100, date(2027, 3, 1), date(2027, 3, 22)),
]


class Check(unittest.TestCase):
    def test_extend(self):
        self.assertEqual(extend(INVOICES[0], 7).due, date(2027, 3, 29))
        self.assertEqual(extend(INVOICES[0], 5).due, date(2027, 3, 29))
        self.assertEqual(extend(INVOICES[0], 2).due, date(2027, 3, 24))
