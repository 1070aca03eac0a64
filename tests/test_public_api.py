import pkgutil

import promptvet


def test_no_submodule_has_a_public_name():
    """Importing it would put the module in the function's place."""
    assert {each.name for each in pkgutil.iter_modules(promptvet.__path__)}.isdisjoint(promptvet.__all__)


def test_every_public_name_can_be_called():
    assert [name for name in promptvet.__all__ if not callable(getattr(promptvet, name))] == []
