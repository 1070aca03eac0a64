"""A server that cuts a long request to its context window, and answers as if nothing had happened."""

import pytest

from promptvet.config.settings import Model
from promptvet.models import gateway
from promptvet.models.context_window import was_cut
from promptvet_metrics import Transcript
from support import completion, tickets

SERVED = Model(name="m", base_url="http://127.0.0.1:8000/v1")
OLLAMA = Model(name="ollama/qwen3")


def like_ollama(answer, window=4096):
    def script(request):
        tokens = len(request.prompt + request.question) // 4
        return completion(answer(request), input_tokens=tokens if tokens <= window else window // 2 + 2)

    return script


@pytest.mark.parametrize(
    ("model", "text", "read", "is_cut"),
    [
        (SERVED, "word " * 9000, 4096, True),
        (SERVED, "word " * 9000, 2050, True),
        (SERVED, "退款" * 9000, 4000, True),
        (SERVED, "退款" * 8000, 4000, False),
        (OLLAMA, "word " * 9000, 3100, True),
        (OLLAMA, "word " * 3600, 4096, True),
        (SERVED, "word " * 3600, 4096, False),
        (OLLAMA, "word " * 3600, 4050, False),
        (OLLAMA, "退款" * 3000, 3100, False),
        (OLLAMA, "=" * 90_000, 1500, False),
        (SERVED, "word " * 9000, 10, False),
        (SERVED, "word " * 9000, None, False),
        (Model(name="openai/gpt-5"), "word " * 9000, 4096, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cut_is_told_from_the_tokens_that_were_read(model, text, read, is_cut):
    assert was_cut(model, [{"role": "user", "content": text}], Transcript("", input_tokens=read)) == is_cut


@pytest.fixture
def with_a_long_case(project, server):
    server.script = like_ollama(lambda request: request.label)
    rows = tickets(range(10))
    rows[0]["input"] += " and more" * 4000
    project.write("train.jsonl", rows)


@pytest.mark.usefixtures("with_a_long_case")
def test_a_cut_case_is_an_error_until_the_window_is_longer(project, server):
    (error,) = [case["error"] for case in project.eval().json["cases"] if case["error"]]
    assert "OLLAMA_CONTEXT_LENGTH" in error
    server.script = like_ollama(lambda request: request.label, window=32_768)
    assert project.eval().json["summary"]["errors"] == 0


@pytest.mark.usefixtures("with_a_long_case")
def test_a_cut_reply_that_was_cached_is_not_scored(project, server, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(gateway, "was_cut", lambda *arguments: False)
        assert project.eval().json["summary"]["errors"] == 0
    result = project.eval().json
    assert (result["summary"]["errors"], result["spent"]["cached"]) == (1, 9)


def test_the_proposers_request_is_made_to_fit(project, server):
    def answer(request):
        if "<new_instruction>" not in request.question:
            return request.label if "Read it all" in request.prompt else "unsure"
        has_read_all = len(request.prompt + request.question) // 4 <= 4096
        return f"<new_instruction>{'Read it all.' if has_read_all else 'Guess.'}</new_instruction>"

    server.script = like_ollama(answer)
    rows = tickets(range(40))
    project.write(
        "train.jsonl", [row | {"input": row["input"] + f" about item {n}" * 80} for n, row in enumerate(rows)]
    )
    project.configure(proposer="main")
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"].strip()) == ("confirmed", "Read it all.")
    assert "Guess." not in str(result["trials"])
