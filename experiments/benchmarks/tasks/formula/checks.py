"""A match to two decimals. A percent sign is not converted, so 20% is 20.0 and not 0.2."""

import re
from decimal import Decimal


def answer(case, transcript) -> tuple[float, str]:
    """Returns whether the last number in the reply rounds to the expected one."""
    numbers = re.findall(r"-?\d*\.?\d+", re.sub("[,$]", "", transcript.output).replace("−", "-"))
    if not numbers:
        return 0, "gave no number"
    is_right = abs(Decimal(numbers[-1]) - Decimal(str(case.expected))) <= Decimal("0.005")
    return float(is_right), f"expected {case.expected}, got {numbers[-1]}"
