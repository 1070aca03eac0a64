"""The exact set of charges."""

import re


def charges(case, transcript) -> tuple[float, str]:
    """Returns whether the reply names every charge and no other. Their order and a final 罪 do not count."""
    expected, given = _names(case.expected), _names(transcript.output)
    missing, extra = (";".join(sorted(names)) or "无" for names in (expected - given, given - expected))
    return float(given == expected), f"遗漏：{missing}。多出：{extra}。"


def _names(text: str) -> set[str]:
    # Not at 、, which is part of many names.
    return {name.strip().removesuffix("罪") for name in re.split(r"[;；。\n]", text)} - {""}
