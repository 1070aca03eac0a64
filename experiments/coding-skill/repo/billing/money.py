"""Sums of money, in whole cents."""


def line_total(unit_cents, quantity):
    return unit_cents * quantity
