"""Invoices, and questions about lists of them."""

from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True)
class Invoice:
    number: int
    customer: str
    cents: int
    issued: date
    due: date
    status: str = "open"  # open, paid or void


def is_open(invoice):
    return invoice.status == "open"
