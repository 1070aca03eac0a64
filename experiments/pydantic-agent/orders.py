"""The shop's order book."""

STATUSES = ("being packed", "in transit", "delivered", "lost")


def lookup_order(order: str) -> dict[str, str]:
    """Finds an order."""
    number = order.strip().removeprefix("A")
    if not number.isdecimal():
        return {"error": "an order's number looks like A1001"}
    return {"order": order, "status": STATUSES[int(number) % len(STATUSES)]}
