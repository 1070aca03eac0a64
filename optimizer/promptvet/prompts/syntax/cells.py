"""A spreadsheet holds only text. Where a template needs a number or a truth, a cell is read as one."""

import re
from typing import Any


def as_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r" *[-+]?[0-9]{1,100}(\.[0-9]+)? *", value):
        return float(value) if "." in value else int(value)
    return value


def as_truth(value: Any) -> Any:
    """Only the spellings of a stored boolean. Other words, such as "no", may be a real answer."""
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
