"""Invoices, and the sums, dates and texts that go with them."""
