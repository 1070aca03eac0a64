from pathlib import Path

import pytest

from promptvet.errors import ExportRefused
from promptvet.outputs.yaml_edits import with_keys

FILE = Path("experiment.yaml")


@pytest.mark.parametrize(
    ("before", "keys", "after"),
    [
        ("# 模型\nmodel: 'old'  # why\ncases: c\n", {"model": "a/b"}, "# 模型\nmodel: a/b  # why\ncases: c\n"),
        ("model: old\r\ncases: c\r\n", {"model": "1.10"}, 'model: "1.10"\r\ncases: c\r\n'),
        ("params:\n  top_p: 1\n\n# Next\ncases: c\n", {"params": {"n": 2}}, 'params: {"n": 2}\n\n# Next\ncases: c\n'),
        ("\ufeffmodel: old\r\n", {"model": "new"}, "\ufeffmodel: new\r\n"),
        (
            "params: # tuned\n  # why\n  top_p: 1  # a\n  stop: '#' # b\n",
            {"params": {"n": 2}},
            '# tuned\n# why\n# a\nparams: {"n": 2} # b\n',
        ),
        ("cases: c", {"params": {"top_p": 1}}, 'cases: c\nparams: {"top_p": 1}\n'),
        ('{"model": "old", "cases": "c"}', {"model": "new"}, '{"model": "new", "cases": "c"}'),
    ],
)
def test_only_the_keys_change(before, keys, after):
    assert with_keys(before, FILE, keys, is_judged=False) == after


def test_a_model_that_judged_by_default_stays_the_judge():
    assert with_keys("model: old\n", FILE, {"model": "new"}, is_judged=True) == "model: new\njudge: old\n"


@pytest.mark.parametrize("text", ["model: &m old\nproposer: *m\n", "proposer: &m old\nmodel: *m\n"])
def test_a_key_that_others_share_is_left_to_its_owner(text):
    with pytest.raises(ExportRefused, match="Set by hand: model: new"):
        with_keys(text, FILE, {"model": "new"}, is_judged=False)
