"""The gateway under `budget.usd`, with a fake in place of the provider."""

from contextlib import closing, suppress
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import tenacity

from models.wires import by_name
from promptvet.config.settings import Model, Settings
from promptvet.errors import CaseError, EvaluationError, OutOfBudget, TimedOut, Transient
from promptvet.evaluation.evaluator import Pool
from promptvet.models import retrying, routing
from promptvet.models.gateway import Gateway
from promptvet.models.prices import cap_obstacle, repriced
from promptvet.models.token_bounds import max_input_tokens, output_limit
from promptvet.notices import Notice, to_data
from promptvet.runs.ledger import Ledger
from promptvet_metrics import Transcript
from support import Raw, tickets

PRICE = {"input": 1, "output": 10}
SERVED = {"name": "m", "base_url": "http://localhost/v1", "price": PRICE}


class FakeStore(dict):
    def find_reply(self, key, run):
        return self.get(key)

    def save_reply(self, key, receipt):
        self.setdefault(key, receipt)

    def failures(self, run):
        return {key: each for key, each in self.items() if each.error and each.run == run}


@pytest.fixture
def gateway_to(monkeypatch):
    """`reply` takes the parameters as they are sent. With the `store` of an earlier gateway, this one resumes it."""
    monkeypatch.setattr(retrying, "BACKOFF", tenacity.wait_none())

    def build(reply, model=SERVED, store=None, **budget):
        settings, sent = Settings(cases="cases.csv", metrics={}, models={"main": model}, budget=budget), []
        store = FakeStore() if store is None else store
        backend = SimpleNamespace(complete=lambda messages, params, attempt: sent.append(params) or reply(params))
        monkeypatch.setattr(routing.Connections, "connect", lambda *arguments: backend)
        ledger = Ledger(settings.budget, [repriced(each, settings) for each in store.values()])
        warnings = []
        gateway = Gateway(
            SimpleNamespace(settings=settings, folder=Path()), ledger, store, "run", reuse=True, warn=warnings.append
        )

        def ask(text="question", role="agent", **params):
            return gateway.chat("main", [{"role": "user", "content": str(text)}], params, role=role)

        return SimpleNamespace(ask=ask, sent=sent, ledger=ledger, store=store, warnings=warnings)

    return build


def thinks_for(tokens):
    def reply(params):
        limit = params.get("max_tokens") or params.get("max_completion_tokens") or tokens
        text = "answer" * (limit >= tokens)
        return Transcript(text, input_tokens=5, output_tokens=min(limit, tokens), truncated=limit < tokens)

    return reply


def failing(error):
    def reply(params):
        raise error

    return reply


def limits(run):
    return [each["max_tokens"] for each in run.sent]


def test_no_limit_is_added_without_a_cap_or_beside_the_users_own(gateway_to):
    uncapped = gateway_to(thinks_for(9))
    uncapped.ask()
    capped = gateway_to(thinks_for(9), usd=5)
    capped.ask(max_tokens=50)
    assert (uncapped.sent, capped.sent) == ([{}], [{"max_tokens": 50}])


def test_a_server_that_may_ignore_max_completion_tokens_gets_max_tokens_too_unless_it_refuses(gateway_to):
    def reply(params):
        if "max_tokens" in params:
            raise EvaluationError("Setting 'max_tokens' and 'max_completion_tokens' together is not supported.")
        return thinks_for(9)(params)

    run = gateway_to(reply, usd=5)
    assert [run.ask(n, max_completion_tokens=50).output for n in range(2)] == ["answer"] * 2
    assert run.sent == [{"max_completion_tokens": 50, "max_tokens": 50}, *[{"max_completion_tokens": 50}] * 2]


def test_openais_plea_for_a_higher_limit_raises_it(project, server):
    plea = "max_tokens or model output limit was reached. Please try again with higher max_tokens."
    server.script = lambda request: request.label if request["max_tokens"] > 9000 else Raw(400, plea)
    project.write("train.jsonl", tickets([0]))
    project.configure(models={"main": project.model("main", price=PRICE)}, budget={"usd": 5})
    assert project.eval().json["summary"]["score"] == 1
    assert [request["max_tokens"] for request in server.requests] == [8192, 32_000]


def as_the_provider_would(name, sent, thinking, answer):
    """The reply of a model that would think and answer for so many tokens, by its provider's rules on limits."""
    answer_limit, total_limit = sent.get("max_tokens", 4096), 10**6
    if "qwen" in name:
        thinks = sent.get("enable_thinking", "3.5" in name)
        thinking = min(thinking, sent.get("thinking_budget", 81_920)) * thinks
    elif "doubao" in name:
        assert not ("max_tokens" in sent and "max_completion_tokens" in sent)
        if "max_completion_tokens" in sent:
            answer_limit, total_limit = 10**6, sent["max_completion_tokens"]
    elif "xai" in name:
        thinking = min(thinking, 30_000)
    else:
        answer_limit, total_limit = 10**6, output_limit(Model(name=name), sent)
    thinking = min(thinking, total_limit)
    written = min(answer, answer_limit, total_limit - thinking)
    counts = {"input_tokens": 5, "output_tokens": thinking + written, "reasoning_tokens": thinking}
    return Transcript("x" * written, truncated=written < answer, **counts)


UNASKED_THINKERS = ["dashscope/qwen3.5-plus", "volcengine/doubao-seed-2-0-pro"]


@pytest.mark.parametrize("name", UNASKED_THINKERS)
@pytest.mark.parametrize("address", [{}, {"base_url": "http://localhost/v1"}])
def test_thinking_that_nobody_asked_for_gets_a_bound_that_rises_until_it_is_not_met(gateway_to, name, address):
    model = {"name": name.partition("/")[2] if address else name, "price": PRICE} | address
    run = gateway_to(lambda sent: as_the_provider_would(name, sent, 20_000, 50), model, usd=5)
    reply = run.ask(max_tokens=100)
    assert (reply.reasoning_tokens, reply.output, reply.truncated, len(run.sent)) == (20_000, "x" * 50, False, 2)


@pytest.mark.parametrize("name", UNASKED_THINKERS)
def test_the_users_limit_on_the_answer_holds_beside_that_bound(gateway_to, name):
    run = gateway_to(lambda sent: as_the_provider_would(name, sent, 500, 400), {"name": name, "price": PRICE}, usd=5)
    reply = run.ask(max_tokens=100)
    assert (reply.output, reply.truncated, len(run.sent)) == ("x" * 100, True, 1)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("dashscope/qwen-plus", {}),
        ("dashscope/qwen3.5-plus", {"enable_thinking": False}),
        ("volcengine/doubao-seed-2-0-pro", {"reasoning_effort": "none"}),
        ("volcengine/doubao-1-5-pro-32k", {}),
        ("openrouter/qwen/qwen3.5-plus", {}),
    ],
)
def test_a_model_that_does_not_think_beyond_its_limit_gets_no_other(gateway_to, name, params):
    run = gateway_to(thinks_for(9), {"name": name, "price": PRICE}, usd=0.01)
    run.ask(max_tokens=100, **params)
    assert run.sent == [{"max_tokens": 100, **params}]


def test_a_picture_is_reserved_for_as_a_picture_and_not_as_its_text():
    def request(size):
        return [
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}],
            }
        ]

    assert 5000 < max_input_tokens(request(100), {}) == max_input_tokens(request(10**6), {}) < 20_000


def test_a_cap_leaves_room_to_think(gateway_to):
    run = gateway_to(thinks_for(6000), usd=5)
    assert (run.ask().output, len(run.sent)) == ("answer", 1)


def test_a_reply_that_meets_the_limit_is_paid_for_and_asked_again_with_more_which_the_next_call_keeps(gateway_to):
    run = gateway_to(thinks_for(20_000), usd=5)
    assert [run.ask(n).output for n in range(2)] == ["answer"] * 2
    assert limits(run) == [8192, 32_000, 32_000]
    assert (run.ledger.spent().calls, run.ledger.spent().output_tokens) == (3, 8192 + 40_000)


def test_a_reply_is_never_scored_cut_short_for_want_of_money(gateway_to):
    with pytest.raises(OutOfBudget):
        gateway_to(thinks_for(6000), usd=0.05).ask()


def test_a_small_cap_still_allows_short_replies(gateway_to):
    run = gateway_to(thinks_for(9), usd=0.02)
    assert {run.ask(n).output for n in range(40)} == {"answer"}


@pytest.mark.parametrize("kind", [CaseError, EvaluationError])
def test_a_limit_that_the_model_refuses_is_lowered(gateway_to, kind):
    def reply(params):
        if params["max_tokens"] > 3000:
            raise kind("HTTP 400: max_tokens is too large for a context length of 4096")
        return thinks_for(9)(params)

    run = gateway_to(reply, usd=5)
    assert [run.ask(n).output for n in range(2)] == ["answer"] * 2
    assert limits(run) == [8192, 4096, 2048, 2048]


def test_a_prompt_that_is_too_long_at_any_limit_is_one_cases_error(gateway_to):
    with pytest.raises(CaseError, match=r"^maximum context length"):
        gateway_to(failing(CaseError("maximum context length")), usd=5).ask()


def test_the_limit_takes_the_name_that_a_server_asks_for(gateway_to):
    def reply(params):
        if "max_tokens" in params:
            raise EvaluationError("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return thinks_for(9)(params)

    assert gateway_to(reply, usd=5).ask().output == "answer"


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("anthropic/claude-sonnet-4-5", {"reasoning_effort": "high"}),
        ("dashscope/qwen-plus", {"enable_thinking": True, "thinking_budget": 9000}),
        ("dashscope/qwq-plus", {}),
        ("xai/grok-4", {}),
    ],
)
def test_thinking_that_comes_on_top_of_max_tokens_is_reserved(gateway_to, name, params):
    run = gateway_to(thinks_for(9), {"name": name, "price": PRICE}, usd=0.05)
    with pytest.raises(OutOfBudget):
        run.ask(max_tokens=100, **params)
    assert run.sent == []


def test_each_time_out_counts_at_its_worst_case_and_a_resume_counts_it_and_asks_again(gateway_to):
    run = gateway_to(failing(TimedOut("no reply")), usd=0.025)
    with pytest.raises(OutOfBudget):
        run.ask(max_tokens=1000)
    assert (len(run.sent), run.ledger.spent().usd) == (2, pytest.approx(0.02, abs=0.001))
    resumed = gateway_to(thinks_for(9), store=run.store, usd=1)
    assert resumed.ask(max_tokens=1000).output == "answer"
    assert (resumed.ledger.spent().calls, resumed.ledger.spent().usd) == (1, pytest.approx(0.02, abs=0.001))


def test_a_blocked_reply_is_paid_for_once(gateway_to):
    run = gateway_to(failing(CaseError("refused", answered=True, tokens=(1000, 200))), usd=5)
    for _ in range(2):
        with pytest.raises(CaseError, match="refused"):
            run.ask()
    assert (len(run.sent), run.ledger.spent().usd) == (1, pytest.approx(0.003))


def test_a_request_that_the_provider_turned_away_costs_nothing(gateway_to):
    run = gateway_to(failing(Transient("HTTP 503")), usd=5)
    with pytest.raises(CaseError):
        run.ask()
    assert (run.ledger.spent().calls, run.ledger.spent().usd, run.store) == (0, 0, {})


@pytest.mark.parametrize(("role", "most"), [("proposer", 3), ("judge", 8)])
def test_a_proposer_or_judge_that_is_always_cut_short_soon_stops_the_run(gateway_to, role, most):
    run = gateway_to(thinks_for(500))
    with pytest.raises(EvaluationError, match=f'"main" has given no usable reply as the {role}.*`max_tokens`'):
        for number in range(100):
            run.ask(number, role, max_tokens=100)
    assert len(run.sent) == most


def test_the_first_useless_reply_is_warned_of(gateway_to):
    run = gateway_to(thinks_for(500))
    for number in range(2):
        run.ask(number, "judge", max_tokens=100)
    (warning,) = run.warnings
    assert (warning.kind, warning.arguments["alias"]) == ("warning.useless_reply", "main")
    assert (warning.arguments["role"].kind, warning.arguments["why"].kind) == ("phrase.role_judge", "error.cut_short")


@pytest.mark.parametrize("answered", [True, False])
def test_an_error_stays_a_notice_with_no_key_left_in_it(gateway_to, monkeypatch, answered):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-0123456789abcdefghij")
    run = gateway_to(failing(CaseError(Notice("error.rejected", cause=f"bad {key}"), answered=answered)))
    with pytest.raises(CaseError) as raised:
        run.ask()
    errors = [str(raised.value), *(receipt.error for receipt in run.store.values())]
    assert [error.kind for error in errors] == ["error.rejected"] * (2 if answered else 1)
    assert key[3:] not in str(to_data(errors))


def test_one_that_has_given_a_whole_reply_goes_on_even_if_that_was_cached(gateway_to):
    first = gateway_to(thinks_for(500))
    first.ask("easy", "judge")
    run = gateway_to(thinks_for(500), store=first.store)
    run.ask("easy", "judge")
    assert all(run.ask(number, "judge", max_tokens=100).truncated for number in range(20))


@pytest.mark.parametrize("seed", range(60))
def test_random_replies_thinking_and_failures_never_pass_the_cap(gateway_to, seed):
    random, bills = Random(seed), []
    names = ["openai/m", "anthropic/claude-sonnet-4-5", "gemini/m", "dashscope/qwen-plus", "xai/m", *UNASKED_THINKERS]
    name = names[seed % len(names)]
    model, cap = {"name": name, "price": PRICE}, 10 ** random.uniform(-1.5, 0.7)
    params = random.choice([{}, {"max_tokens": 300}, {"max_completion_tokens": 300}])
    params |= random.choice([{}, {"reasoning_effort": "medium"}])
    params |= {"enable_thinking": True} if name == "dashscope/qwen-plus" else {}

    def reply(sent):
        thinking, answer = (random.choice([random.randint(1, 300), random.randint(1, most)]) for most in (80_000, 9000))
        whole = as_the_provider_would(name, sent, thinking, answer)
        tokens, fate = (whole.input_tokens, whole.output_tokens), random.random()
        if fate < 0.1:
            raise Transient("HTTP 503")
        bills.append((tokens[0] * PRICE["input"] + tokens[1] * PRICE["output"]) / 1e6)
        if fate < 0.2:
            raise TimedOut("no reply")
        if fate < 0.3:
            raise CaseError("blocked", answered=True, tokens=random.choice([tokens, (None, None)]))
        if fate < 0.4:
            raise Transient("the server ended the reply with: error", tokens=tokens)
        return whole if fate < 0.9 else Transcript("x", truncated=whole.truncated)

    def ask(number):
        with suppress(CaseError):
            run.ask(number, **params)

    store = FakeStore()
    for _ in ("a run", "its resume"):
        run = gateway_to(reply, model, store, usd=cap)
        pool = Pool(random.choice([1, 8, 32]), lambda done, total: None)
        with closing(pool), pytest.raises(OutOfBudget):
            pool.map(ask, range(100_000))
    assert sum(bills) <= run.ledger.paid.usd + 1e-9 <= cap + 2e-9
    assert bills or cap < 0.35


@pytest.mark.parametrize(
    "params", [{"candidate_count": 4}, {"generationConfig": {"candidateCount": 2}}, {"best_of": 3}]
)
def test_several_replies_to_one_request_cannot_be_capped(params):
    model = Model(name="gemini/m", price=PRICE)
    assert cap_obstacle(model, params).kind == "budget.unbounded"
    assert cap_obstacle(model, {"candidate_count": 1}) is None


@pytest.mark.parametrize("params", [{}, {"reasoning_effort": "none"}])
def test_thinking_is_bounded_at_a_provider_that_only_the_address_in_a_variable_names(gateway_to, monkeypatch, params):
    monkeypatch.setenv("OPENAI_API_BASE", "http://localhost/dashscope/v1")
    run = gateway_to(thinks_for(9), {"name": "openai/qwen3.5-27b", "price": PRICE}, usd=5)
    run.ask(max_tokens=100, **params)
    assert run.sent == [{"max_tokens": 100, "thinking_budget": 8192, **params}]


def test_another_makers_model_behind_openais_variable_gets_a_limit_that_it_reads(project, server, monkeypatch):
    model = by_name("openai/deepseek-chat", server, monkeypatch) | {"price": PRICE}
    project.write("train.jsonl", tickets([0]))
    project.configure(models={"main": model}, budget={"usd": 5})
    project.eval()
    assert server.requests[0]["max_tokens"] == 8192


def test_a_reply_that_is_billed_and_cannot_be_read_counts_against_the_cap(project, server, monkeypatch):
    monkeypatch.setattr(retrying, "BACKOFF", tenacity.wait_none())
    server.script = lambda request: Raw(body={"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1000}})
    project.configure(
        models={"main": project.model("main", price=PRICE)}, params={"max_tokens": 1000}, budget={"usd": 0.5}
    )
    project.eval()
    assert 0 < len(server.requests) * 0.01 <= 0.5
