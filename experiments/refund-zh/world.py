"""A made-up shop. Each attempt gets its own order book, which the tools change."""


def fresh(vars: dict) -> dict:
    orders = {each["订单号"]: each for each in vars["orders"]}
    return {"phone": vars["phone"], "orders": orders, "refunded": [], "handed_over": []}


def find_orders(phone: str, state: dict) -> list | dict:
    if "".join(filter(str.isdigit, phone)) != state["phone"]:
        return {"error": "这个手机号下没有订单"}
    return list(state["orders"].values())


def issue_refund(order: str, state: dict) -> dict:
    """It checks no policy: that is the agent's job."""
    return _close(order, state, "refunded", "已退款")


def hand_over(order: str, state: dict) -> dict:
    return _close(order, state, "handed_over", "已转质检专员")


def _close(order: str, state: dict, outcome: str, status: str) -> dict:
    if order not in state["orders"]:
        return {"error": f"没有订单 {order}"}
    if order not in state[outcome]:
        state[outcome].append(order)
    return {"订单号": order, "状态": status}
