import json
import os
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.models.secrets import Secrets
from promptvet_metrics import Transcript

KEY = "sk-4f9Qz7Lm2Xc8Vb1Nw6Tr"
TWIN = "sk-9a1Bc3De5Fg7Hi9Jk2Lm"
PASSWORD = 'pass"口令 word\\2027'
MASK = "sk-" + "x" * 20


def secrets_of(*values):
    with patch.dict(os.environ, {f"N{number}_SECRET": value for number, value in enumerate(values)}, clear=True):
        return Secrets()


@given(st.lists(st.sampled_from([KEY, TWIN, f"{KEY}-long", PASSWORD, MASK]) | st.text(max_size=4)).map("".join))
def test_the_cache_holds_no_secret_and_gives_back_the_reply_as_it_came(text):
    secrets = secrets_of(KEY, TWIN, f"{KEY}-long", PASSWORD)
    call = {"function": {"arguments": json.dumps({"text": text})}}
    reply = Transcript(text, [{"role": "assistant", "tool_calls": [call]}], {text: [text]})
    stored = secrets.to_cache(reply)
    assert not any(part in repr(stored) for part in (KEY[3:], TWIN[3:], "word"))
    assert secrets.from_cache(stored) == reply


@pytest.mark.parametrize("environment", [[KEY], [TWIN], []])
def test_a_mask_that_an_earlier_release_cached_is_never_a_reply(environment):
    assert secrets_of(*environment).from_cache(Transcript(f"It is {MASK}.")) is None


@pytest.mark.parametrize("environment", [[TWIN], []])
def test_a_secret_is_not_replaced_by_another_of_its_shape(environment):
    assert secrets_of(*environment).from_cache(secrets_of(KEY).to_cache(Transcript(KEY))) is None


@pytest.mark.parametrize(
    ("quoted", "shown"),
    [(KEY.lower(), MASK), (f'"{KEY[:8]}…"', '"sk-xxxxx…"'), (PASSWORD[:14], 'pasx"xx xxxx\\x'), ("sk-…", "sk-…")],
)
def test_a_reason_that_quotes_a_secret_in_part_is_masked(quoted, shown):
    assert secrets_of(KEY, PASSWORD).hide_in_message(quoted) == shown
