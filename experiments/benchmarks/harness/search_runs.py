"""One search on a task, and then its winner on the test cases.

A run always starts afresh. Every reply is recorded, so one that was killed is soon back where it stopped.
"""

import re
from dataclasses import asdict, astuple, dataclass
from functools import cache
from math import ceil
from statistics import fmean

import yaml

from experiments.benchmarks.harness.commands import PATIENT_RUN, promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import new_run_folder
from experiments.benchmarks.harness.frontier import FrontierModel
from experiments.benchmarks.harness.frontier_agent import RUBRIC, FrontierAgent
from experiments.benchmarks.harness.servers import RecordingProxy
from experiments.benchmarks.tasks import settings_of, write_experiment
from promptvet.config.prompts import text_of
from promptvet.runs.budget import JUDGED_REFUSALS, SAFETY

# For a small model that is its own proposer. It answers cases at temperature 0.
SMALL_PROPOSER_PARAMS = {"temperature": 0.7, "max_tokens": 400}
SMALL_PROPOSER_TOKENS = 2000
# The frontier model reports no tokens, so its texts are counted with this model's tokenizer.
TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
# The `search` settings of each method that is more than a strategy's name.
VARIANTS = {"native-no-examples": {"strategy": "native", "examples": 0}}
JUDGED_INPUT = re.compile(r"<input>(.*?)</input>", re.DOTALL)


@dataclass(frozen=True)
class SearchRun:
    """What decides a run. `method` is a search strategy or one of the `VARIANTS`, and `budget` is in calls."""

    task: str
    method: str
    seed: int
    budget: int

    def __str__(self):
        return "-".join(map(str, astuple(self)))

    @property
    def search(self):
        """The run's `search` settings."""
        return {"seed": self.seed, "strategy": self.method} | VARIANTS.get(self.method, {})


def search_and_test(run, cases, options, small_proposer=False):
    """Returns the run's row of results. Raises BenchmarkError if any request went unanswered.

    The proposer is the frontier model or, with `small_proposer`, the task's own model.
    """
    folder = new_run_folder(options.work, run)
    # Runs of one strategy and seed share the reply to an equal request.
    frontier = FrontierModel.from_options(
        options, run.task, f"{run.search['strategy']}-{run.seed}", folder / "proposer"
    )
    with _agent_server(run.task, options) as proxy:
        settings = _settings(run, proxy, frontier, len(cases.test), small_proposer)
        write_experiment(run.task, folder / "search", cases, **settings)
        try:
            result = run_command(folder / "search", "optimize", program=promptvet_without_mlflow()).result
            during_search, proxy.exchanges = proxy.exchanges, {}
            first_prompt = result["baseline"]["prompts"]["main"]
            winner = (result["winner"] or result["baseline"])["prompts"]["main"]
            first_scores = _test_scores(run.task, first_prompt, folder / "first", cases, settings)
            scores = _test_scores(run.task, winner, folder / "winner", cases, settings)
        finally:
            # A search goes on without a proposer that fails, and its score would then say nothing of the method.
            frontier.check_answered()
            proxy.check_answered()

    # The confirmation is not counted. The test made its requests again, except any to judge a fixed refusal.
    served_calls = [
        (request, reply)
        for key, (request, reply) in during_search.items()
        if key not in proxy.exchanges and not _judges_one_of(cases.test, request)
    ]
    frontier_tokens = [
        (count_tokens(exchange["request"]), count_tokens(exchange["reply"]))
        for exchange in frontier.exchanges().values()
    ]
    proposer_tokens = frontier_tokens + [reply["tokens"] for request, reply in served_calls if request["temperature"]]
    # A judge is also at temperature 0, and its tokens count with the agent's.
    agent_tokens = [reply["tokens"] for request, reply in served_calls if not request["temperature"]]
    return asdict(run) | {
        "score": fmean(scores.values()),
        "first_score": fmean(first_scores.values()),
        "verdict": result["verdict"],
        "blind": result.get("blind"),
        "calls": len(served_calls) + len(frontier_tokens),
        "agent_tokens_in": sum(tokens_in for tokens_in, _ in agent_tokens),
        "agent_tokens_out": sum(tokens_out for _, tokens_out in agent_tokens),
        "proposer_calls": len(proposer_tokens),
        "proposer_tokens_in": sum(tokens_in for tokens_in, _ in proposer_tokens),
        "proposer_tokens_out": sum(tokens_out for _, tokens_out in proposer_tokens),
        "winner_chars": len(text_of(winner)),
        # Examples are left out, as they are the data set's own text.
        "instruction": winner[0]["content"],
        "examples": sum(message["role"] == "assistant" for message in winner),
        "scores": scores,
    }


def count_tokens(text):
    """Returns the length of a text in tokens."""
    return len(_tokenizer().encode(text).ids)


@cache
def _tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(TOKENIZER)


def _agent_server(task, options):
    if settings_of(task)["model"] == "frontier":
        return FrontierAgent(options, task, count_tokens)
    return RecordingProxy(options, task)


def _settings(run, proxy, frontier, test_cases, small_proposer):
    task = settings_of(run.task)
    model = proxy.model(task["model"])
    search = task.get("search", {}) | run.search
    if small_proposer:
        proposer = model | {"params": SMALL_PROPOSER_PARAMS}
        search["proposer_tokens"] = SMALL_PROPOSER_TOKENS
    else:
        proposer = {"name": "frontier", "command": frontier.command()}
    return {
        "models": {"task": model, "proposer": proposer},
        "model": "task",
        "proposer": "proposer",
        "search": search,
        "budget": {"calls": run.budget + _confirmation_reserve(task, test_cases)},
        "run": PATIENT_RUN | {"concurrency": proxy.concurrency},
    }


def _confirmation_reserve(task, test_cases):
    """Returns the calls that promptvet sets aside to score the first prompt and the winner on the test cases."""
    if not any(metric.get("type") == "llm-rubric" for metric in task["metrics"].values()):
        return 2 * test_cases
    # A fixed refusal may be scored too, and each scoring is a call of the agent and one of the judge.
    scorings = 2 * test_cases + min(test_cases, JUDGED_REFUSALS)
    return ceil(scorings * 2 * SAFETY)


def _judges_one_of(cases, request):
    """Returns whether a request asks a judge about an answer to one of these cases."""
    text = request["messages"][-1]["content"]
    judged = RUBRIC.match(text) and JUDGED_INPUT.search(text)
    return bool(judged) and any(case["input"].strip() == judged[1].strip() for case in cases)


def _test_scores(task, prompt, folder, cases, settings):
    """Returns a prompt's score on each test case, by id."""
    write_experiment(task, folder, cases, **settings | {"search": {}, "budget": {}})
    (folder / "prompt.yaml").write_text(yaml.safe_dump(prompt), encoding="utf-8")
    result = run_command(folder, "eval", "--split", "holdout", program=promptvet_without_mlflow()).result
    return {case["id"]: round(case["score"] or 0, 4) for case in result["cases"]}
