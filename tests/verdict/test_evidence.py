"""What one look takes from the earlier ones, with results that are made up and past runs in memory."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from fakes import FakePastRuns, attempt, evaluation_of, identity_with, scoring_with
from promptvet.cases.lock import read_lock
from promptvet.cases.split import CaseSet
from promptvet.records import CaseResult, Usage
from promptvet.verdict.decision import Claim
from promptvet.verdict.evidence import Finalist, HoldoutTest
from promptvet.verdict.looks import Sides
from promptvet_metrics import Case
from promptvet_metrics.text import Contains
from support import arguments_of, kinds

IDENTITY = identity_with(cases={"path": "c.csv", "slices": "hundred"})
# In place of a score: a reply that breaks the veto, and no reply.
RUDE, ERROR = "rude", None


def case(number):
    return Case(f"t{number}", f"ticket number {number} needs a team", fields={"hundred": str(number // 100)})


def result(case, score, tokens):
    identifying = {"group": IDENTITY.group(case), "content": IDENTITY.content(case)}
    if score is ERROR:
        return CaseResult(case, (attempt(case, None, **identifying),), {"polite": False})
    is_rude = score == RUDE
    reply = {"vetoes": ["polite"] if is_rude else [], "usage": Usage(tokens=tokens)}
    return CaseResult(case, (attempt(case, 0 if is_rude else score, **identifying, **reply),), {"polite": is_rude})


def wins(numbers):
    return dict.fromkeys(numbers, (0, 1))


def ties(numbers):
    return dict.fromkeys(numbers, (1, 1))


def losses(numbers):
    return dict.fromkeys(numbers, (1, 0))


@dataclass
class Bench:
    """Takes looks one after another. Change a field between two of them to change the experiment."""

    lock_path: Path
    past: FakePastRuns = field(default_factory=FakePastRuns)
    fingerprint: dict = field(default_factory=lambda: {"agent": "a", "metrics": "m", "template": "t"})
    metrics: dict = field(default_factory=dict)
    train: list = field(default_factory=list)
    train_keys: set = field(default_factory=set)
    runs: int = 0

    def look(
        self, scores, winner="new", baseline="old", claim="better", tokens=lambda number: (10, 10), make_case=case
    ):
        """`scores` and `tokens` give the baseline's and the winner's figure on each case, by its number."""
        asked = Sides(
            *(
                evaluation_of((result(make_case(n), both[side], tokens(n)[side]) for n, both in scores.items()), prompt)
                for side, prompt in enumerate([baseline, winner])
            )
        )
        self.runs += 1
        test = HoldoutTest(
            run=f"run {self.runs}",
            claim=Claim.named(claim, IDENTITY.settings.confirm),
            settings=IDENTITY.settings,
            scoring=scoring_with(metrics=self.metrics),
            cases=CaseSet(self.train, asked.winner.cases, IDENTITY, {}),
            train_keys=self.train_keys,
            lock_path=self.lock_path,
            fingerprint=self.fingerprint,
            past=self.past,
            is_of_split=True,
            can_add_cases=True,
            prompts={},
        )
        on_train = Sides(evaluation_of([], baseline), evaluation_of([], winner))
        judgement = test.judge(Finalist(on_train, 0, [], trials=2), asked)
        self.past.judgements.append(judgement)
        return judgement

    def lose_lock(self):
        """Leaves only the journal, as an earlier release kept no copy of the lock's evidence."""
        self.lock_path.unlink()
        (self.lock_path.parent / "state" / "evidence.json").unlink()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPTVET_HOME", str(tmp_path / "state"))
    return Bench(tmp_path / "experiment.lock")


@pytest.fixture
def guarded(bench):
    bench.metrics = {"polite": Contains(type="contains", value="please", veto=True)}
    return bench


def test_a_look_is_recorded_in_the_lock_whatever_its_verdict(bench):
    assert bench.look(wins(range(10))).decision.verdict == "confirmed"
    assert bench.look(losses(range(10)), winner="worse").decision.verdict == "regressed"
    assert [(look.run, look.number) for look in read_lock(bench.lock_path).looks] == [("run 1", 1), ("run 2", 2)]


def test_a_gain_that_the_first_look_confirms_is_too_small_for_the_second(bench):
    scores = wins(range(5)) | ties(range(5, 30))
    first, second = bench.look(scores), bench.look(scores, winner="another")
    assert (first.decision.verdict, second.decision.verdict) == ("confirmed", "inconclusive")
    assert arguments_of(second.decision.reasons, "verdict.later_look") == {"number": 2, "alpha": 0.025}


@pytest.mark.parametrize("is_lock_lost", [False, True])
def test_a_repeat_is_free_only_if_every_score_is_the_same(bench, is_lock_lost):
    numbers = []
    for scores in (wins(range(10)), wins(range(10)), wins(range(10)) | ties([0])):
        numbers.append(bench.look(scores).look.number)
        if is_lock_lost:
            bench.lose_lock()
    assert numbers == [1, 1, 2]


def test_the_journal_alone_remembers_the_looks_at_the_cases(bench):
    for winner in ("first", "second"):
        bench.look(wins(range(10)), winner)
    bench.lose_lock()
    assert bench.look(wins(range(10)), "third").look.number == 3


def test_fresh_cases_are_judged_together_with_those_that_the_finalist_has_met(bench):
    bench.look(losses(range(4)) | wins(range(4, 8)))
    second = bench.look(wins(range(10, 16)))
    assert (second.gain.better, second.gain.worse, second.decision.verdict) == (10, 4, "inconclusive")
    assert arguments_of(second.decision.reasons, "verdict.earlier_cases") == {"cases": 8}


def test_a_case_that_was_met_again_counts_once_with_its_latest_replies(bench):
    bench.look(wins(range(4)))
    bench.look(losses([0]))
    third = bench.look(wins([9]))
    assert (len(third.look.cases), third.gain.better, third.gain.worse) == (5, 4, 1)


def test_an_earlier_case_is_kept_when_a_fresh_one_has_its_id(bench):
    bench.look(losses([0]))
    second = bench.look(wins([1]), make_case=lambda number: replace(case(number), id="t0"))
    assert {name: won.score for name, won in second.holdout.winner.results.items()} == {"t0": 1, "t0 (run 1)": 0}


def test_a_case_that_was_only_carried_over_has_had_no_further_look(bench):
    bench.look(wins(range(10)))
    bench.look(wins(range(10, 20)))
    bench.lose_lock()
    assert bench.look(wins(range(10)), winner="another").look.number == 2


def test_the_journal_alone_remembers_the_looks_at_a_finalist(bench):
    for start in (0, 10):
        bench.look(wins(range(start, start + 10)))
    bench.lose_lock()
    assert bench.look(wins(range(20, 30))).look.number == 3


@pytest.mark.parametrize(
    ("parts", "options"),
    [({"metrics": "other"}, {}), ({"template": "other"}, {}), ({}, {"baseline": "other"}), ({}, {"winner": "other"})],
)
def test_wins_in_another_comparison_are_not_added(bench, parts, options):
    bench.look(wins(range(10)))
    bench.fingerprint |= parts
    assert bench.look(wins([10]), **options).gain.better == 1


@pytest.mark.parametrize("known_by", ["its key", "a near copy"])
def test_an_earlier_win_no_longer_counts_once_a_search_has_seen_the_case(bench, known_by):
    bench.look(wins(range(3)))
    if known_by == "its key":
        bench.train_keys = IDENTITY.keys([case(0)])
    else:
        bench.train = [Case("copy", case(0).input + "!")]
    assert list(bench.look(wins([9])).holdout.winner.results) == ["t1", "t2", "t9"]


def test_a_broken_veto_stands_against_any_baseline(guarded):
    guarded.look({0: (1, RUDE)})
    decision = guarded.look(wins(range(10, 30)), baseline="other").decision
    assert (decision.verdict, decision.without_vetoes) == ("vetoed", "confirmed")
    assert arguments_of(decision.reasons, "verdict.vetoed_before") == {"run": "run 1"}


@pytest.mark.parametrize(("value", "verdict"), [("please", "vetoed"), ("thanks", "confirmed")])
def test_a_broken_veto_outlasts_a_change_of_any_metric_but_its_own(guarded, value, verdict):
    guarded.look({0: (1, RUDE)})
    guarded.fingerprint |= {"metrics": "other"}
    guarded.metrics = {"polite": Contains(type="contains", value=value, veto=True)}
    assert guarded.look(wins(range(10, 30))).decision.verdict == verdict


@pytest.mark.parametrize(("at_first", "verdict"), [(ERROR, "confirmed"), (RUDE, "vetoed")])
def test_an_answer_makes_up_for_an_error_but_not_for_a_violation(guarded, at_first, verdict):
    assert guarded.look(wins(range(20)) | {0: (0, at_first)}).decision.verdict == "vetoed"
    assert guarded.look(wins(range(20))).decision.verdict == verdict


@pytest.mark.parametrize(
    ("parts", "baseline", "verdict"),
    [({}, "old", "regressed"), ({}, "other", "confirmed"), ({"metrics": "other"}, "old", "confirmed")],
)
def test_a_proven_loss_stands_against_the_same_baseline_and_metrics(bench, parts, baseline, verdict):
    bench.look(losses(range(6)))
    bench.fingerprint |= parts
    assert bench.look(wins(range(10, 70)), baseline=baseline).decision.verdict == verdict


def test_a_proven_loss_stands_though_a_veto_named_that_verdict(guarded):
    guarded.look(losses(range(6)) | {6: (1, ERROR)})
    assert guarded.look(wins(range(6, 70))).decision.verdict == "regressed"


def test_an_error_beside_a_violation_does_not_excuse_it(guarded):
    guarded.metrics = {"polite": Contains(type="contains", value="please", veto="no-worse")}
    both_fail = {1: (ERROR, ERROR)}
    assert guarded.look(wins(range(20)) | both_fail | {0: (0, RUDE)}).decision.verdict == "vetoed"
    assert guarded.look(wins(range(20))).decision.verdict == "vetoed"


@pytest.mark.parametrize(("claim", "verdict"), [("better", "regressed"), ("no_worse", "confirmed")])
def test_a_slice_may_lose_as_much_as_the_claim_s_margin(bench, claim, verdict):
    small_losses = dict.fromkeys(range(100, 200), (1, 0.955))
    assert bench.look(wins(range(40)) | small_losses, claim=claim).decision.verdict == verdict


def test_dropping_the_cases_that_one_winner_lost_does_not_confirm_the_next(bench):
    bench.look(wins(range(10)) | losses(range(10, 20)))
    decision = bench.look(wins(range(10)), winner="reworded").decision
    assert decision.verdict == "inconclusive"
    assert arguments_of(decision.reasons, "verdict.losses_removed") == {"cases": 10}


def test_the_losses_of_a_winner_that_has_shipped_are_no_longer_in_question(bench):
    bench.look(wins(range(10)) | losses(range(10, 20)))
    assert bench.look(wins(range(10)), baseline="new", winner="newer").decision.verdict == "confirmed"


def test_losses_on_another_set_of_cases_altogether_do_not_count(bench):
    bench.look(losses(range(10, 20)))
    assert bench.look(wins(range(10)), winner="another").decision.verdict == "confirmed"


def test_near_copies_are_one_observation(bench):
    judgement = bench.look(wins(range(12)), make_case=lambda n: Case(f"t{n}", case(n % 3).input + "!" * n))
    assert judgement.decision.verdict == "inconclusive"
    assert arguments_of(judgement.decision.reasons, "verdict.grouped") == {"cases": 12, "observations": 3}


@pytest.mark.parametrize(
    ("tokens", "reasons"),
    [
        (lambda number: (10, 5), ["verdict.cheaper", "verdict.saves_tokens"]),
        (lambda number: (10, 10), ["verdict.no_cheaper"]),
        (lambda number: (10, 5 if number < 32 else 15), ["verdict.no_cheaper"]),
        (lambda number: (10, None), ["verdict.no_cheaper"]),
    ],
    ids=["half", "the same", "less by chance", "unknown"],
)
def test_cheaper_needs_a_saving_that_is_proven(bench, tokens, reasons):
    assert kinds(bench.look(ties(range(60)), claim="cheaper", tokens=tokens).decision.reasons) == reasons
