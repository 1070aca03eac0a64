"""The examples in the source's docstrings are true."""

import doctest
from importlib import import_module

import pytest

from support import ROOT

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__")
    for folder in ("optimizer", "metrics")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_a_modules_examples_give_what_they_show(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed
