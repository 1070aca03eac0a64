import pytest
from hypothesis import given
from hypothesis import strategies as st

import promptvet
from promptvet.models.backend import Embeddings, cosine_similarities
from support import Raw

VECTORS = {"east": [2, 0], "north-east": [3, 4], "north": [0, 1], "west": [-1, 0]}


def embeddings(request):
    items = [{"index": n, "embedding": VECTORS.get(text, [1, 1])} for n, text in enumerate(request["input"])]
    return Raw(body={"data": items[::-1], "usage": {"prompt_tokens": 500}})


def comparing(project, reply, expected="east", script=embeddings, **settings):
    project.server.script = script
    project.write("one.jsonl", [{"input": "Where?", "reply": reply, "expected": expected}])
    usual = {
        "models": {"vectors": project.model("vectors", price={"input": 2, "output": 0}, params={"dimensions": 2})},
        "model": None,
        "embedder": "vectors",
        "agent": {"recorded": "reply"},
        "cases": {"path": "one.jsonl", "holdout": 0},
        "metrics": {"close": {"type": "similar"}},
    }
    project.configure(**usual | settings)


@pytest.mark.parametrize(
    ("reply", "expected", "score"),
    [("east", "east", 1), ("north-east", "east", 0.6), ("west", "east", 0), ("north-east", ["east", "north"], 0.8)],
)
def test_it_is_the_closest_cosine_cut_to_0_and_1(project, reply, expected, score):
    comparing(project, reply, expected)
    mark = project.eval().json["cases"][0]["metrics"]["close"]
    assert (mark["score"], mark["passed"]) == (score, score >= 0.8)


def test_a_call_is_counted_priced_and_cached(project, server):
    comparing(project, "north")
    (share,) = project.eval().json["spent"]["shares"]
    assert (share["role"], share["calls"], share["usd"]) == ("embedder", 1, 0.001)
    assert project.eval().json["spent"]["cached"] == 1
    (request,) = server.requests
    assert (request.path, request) == (
        "/v1/embeddings",
        {"dimensions": 2, "model": "vectors", "input": ["north", "east"]},
    )


def test_an_empty_reply_scores_0_with_no_call(project, server):
    comparing(project, " ")
    assert (project.eval().json["summary"]["score"], server.requests) == (0, [])


def test_a_passing_fault_is_retried(project, server):
    comparing(project, "east", script=lambda request: embeddings(request) if server.requests[1:] else Raw(503))
    assert project.eval().json["summary"]["score"] == 1


@pytest.mark.parametrize("vectors", [[[1, 0]], [[1, 0], [0, 0]], [[1, 0], [1]], [[1, 0], [None, 1]], ["a", "b"], []])
def test_unusable_vectors_are_an_error_and_never_a_score(project, vectors):
    comparing(project, "east", script=lambda request: Raw(body={"data": [{"embedding": vector} for vector in vectors]}))
    (case,) = project.eval().json["cases"]
    assert case["score"] is None and 'embedder "vectors"' in case["error"]


def test_the_budget_stops_it(project, server):
    comparing(
        project,
        "east",
        budget={"calls": 1},
        metrics={"a": {"type": "similar"}, "b": {"type": "similar", "value": "west"}},
    )
    assert (project.eval().code, len(server.requests)) == (3, 1)


def test_scores_saved_with_another_embedder_do_not_compare(project):
    comparing(project, "east")
    project.eval("--save-baseline", "saved.json")
    project.configure(models={"vectors": project.model("other")})
    assert "embedder changed" in project.eval("--baseline", "saved.json").err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedder": None}, "metrics.close: `similar` needs an `embedder`"),
        ({"embedder": None, "metrics": {"p": {"type": "progress", "value": [{"type": "similar"}]}}}, "`embedder`"),
        ({"embedder": "vector"}, 'embedder: cannot reach "vector"'),
        ({"embedder": "anthropic/claude"}, "has no OpenAI-style /embeddings"),
        ({"embedder": "openai/text-embedding-3-small"}, "OPENAI_API_KEY is not set"),
        ({"models": {"vectors": {"command": ["cat"]}}}, "gives no vectors"),
    ],
)
def test_mistakes_are_refused_before_any_call(project, settings, message):
    comparing(project, "east", **settings)
    project.refuses(message, command="eval")


def test_validate_knows_the_list_price_and_pings(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_API_BASE", server.url)
    comparing(project, "east", embedder="openai/text-embedding-3-small")
    found = promptvet.validate("experiment.yaml", ping=True)
    assert ([ping.role for ping in found.pings], found.prices[0].input) == (["embedder"], 0.02)


@given(st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=50).filter(any), st.floats(0.01, 100))
def test_a_vector_is_exactly_like_itself_at_any_length(vector, factor):
    class Scaling:
        def embed(self, texts, params):
            return Embeddings.of([vector, [factor * component for component in vector]], 2, None)

    assert cosine_similarities(Scaling(), ["a", "a"], {}).data["cosines"] == [1]


@pytest.mark.slow
def test_a_local_model_finds_a_paraphrase_closer_than_another_subject(project):
    pytest.importorskip("sentence_transformers")
    metrics = {"same": {"type": "similar"}, "other": {"type": "similar", "value": "It will rain tomorrow."}}
    embedder = "local/sentence-transformers/all-MiniLM-L6-v2"
    comparing(project, "We have refunded you.", "Your money was returned.", embedder=embedder, metrics=metrics)
    scores = project.eval().json["summary"]["metrics"]
    assert scores["same"] > scores["other"] + 0.3


@pytest.mark.slow
def test_a_local_model_reads_all_of_a_long_text_and_a_short_one_as_it_is():
    pytest.importorskip("sentence_transformers")
    from promptvet.models.local import LocalEmbedder

    embedder = LocalEmbedder("sentence-transformers/all-MiniLM-L6-v2")
    opening, short = "Thank you for writing to us. " * 50, "We have refunded you."
    texts = [short, opening + f"{short} " * 150, opening + "It will rain tomorrow. " * 150, "退款" * 400]
    alone, refund, rain, _ = embedder.embed(texts, {}).directions
    assert alone @ refund > alone @ rain + 0.2
    assert alone == pytest.approx(embedder._model.encode(short, normalize_embeddings=True), abs=1e-5)
