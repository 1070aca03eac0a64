import threading

import pytest

from promptvet.config.settings import Budget
from promptvet.errors import OutOfBudget
from promptvet.models.prices import LOST, Receipt
from promptvet.runs.ledger import Ledger
from promptvet_metrics import Transcript
from support import PATIENCE_SECONDS


def receipt(usd, model="main", role="agent"):
    return Receipt("run", role, model, Transcript("", input_tokens=10, output_tokens=1, usd=usd), usd or 0)


def lost(usd):
    return Receipt("run", "agent", "main", Transcript("", data=LOST, usd=usd), usd, "timed out")


def spend(ledger, paid, worst=0, is_guess=False):
    with ledger.reserve(paid.model, [worst], is_guess):
        ledger.pay(paid, worst)


def cap_of(refused):
    notice = str(refused.value)
    assert notice.kind == "budget.cap"
    return notice.arguments["cap"].kind, notice.arguments["cap"].arguments


def waits_for_the_call_in_flight(ledger, worst, should_wait):
    """Whether a second call is held back until the first, which turns out to be free, has ended."""
    second = threading.Thread(target=spend, args=[ledger, receipt(0), worst])
    with ledger.reserve("main", [worst], False):
        second.start()
        second.join(0.2 if should_wait else PATIENCE_SECONDS)
        waited = second.is_alive()
        ledger.pay(receipt(0), worst)
    second.join()
    return waited


def test_a_call_is_refused_unless_its_worst_case_fits():
    ledger = Ledger(Budget(usd=1), [receipt(0.75)])
    with pytest.raises(OutOfBudget) as refused:
        spend(ledger, receipt(0.01), worst=0.3)
    assert cap_of(refused) == ("budget.limit_usd", {"usd": 1, "worst": 0.3})
    spend(ledger, receipt(0.01), worst=0.25)


def test_the_first_worst_case_that_fits_is_chosen():
    with Ledger(Budget(usd=1)).reserve("main", [4, 2, 1, 0.5], False) as choice:
        assert choice == 2


def test_calls_that_were_paid_before_a_resume_count():
    with pytest.raises(OutOfBudget) as refused:
        spend(Ledger(Budget(calls=2), [receipt(0), receipt(0)]), receipt(0))
    assert cap_of(refused) == ("budget.limit_calls", {"calls": 2})


@pytest.mark.parametrize("kept", [{"calls": 2, "usd": 0}, {"calls": 0, "usd": 0.95}])
def test_what_is_set_aside_is_not_spent_until_it_is_freed(kept):
    ledger = Ledger(Budget(calls=2, usd=1))
    ledger.set_aside(**kept)
    with pytest.raises(OutOfBudget):
        spend(ledger, receipt(0.1), worst=0.1)
    ledger.set_aside(calls=0, usd=0)
    spend(ledger, receipt(0.1), worst=0.1)


@pytest.mark.parametrize(("worst", "waits"), [(0.6, True), (0.4, False)])
def test_a_call_waits_only_if_it_does_not_fit_beside_those_in_flight(worst, waits):
    ledger = Ledger(Budget(usd=1))
    spend(ledger, receipt(0))
    assert waits_for_the_call_in_flight(ledger, worst, waits) == waits


@pytest.mark.parametrize(("budget", "waits"), [(Budget(usd=100), True), (Budget(), False)])
def test_under_a_cap_in_usd_a_models_first_call_goes_alone(budget, waits):
    assert waits_for_the_call_in_flight(Ledger(budget), 0.01, waits) == waits


def test_a_model_that_billed_past_its_worst_case_reserves_more_from_then_on():
    ledger = Ledger(Budget(usd=1))
    spend(ledger, receipt(0.6), worst=0.1)
    spend(ledger, receipt(0.1, "other"), worst=0.1)
    with pytest.raises(OutOfBudget):
        spend(ledger, receipt(0.6), worst=0.1)


def test_a_guess_is_raised_to_the_most_expensive_call_so_far():
    with pytest.raises(OutOfBudget):
        spend(Ledger(Budget(usd=1), [receipt(0.6)]), receipt(0.6), worst=0.01, is_guess=True)


def test_a_lost_try_costs_money_and_is_not_a_call():
    spent = Ledger(Budget(), [lost(0.5), receipt(0.25)]).spent()
    assert (spent.calls, spent.usd) == (1, 0.75)


def test_lost_tries_are_bounded_by_the_cap_on_calls_too():
    ledger = Ledger(Budget(calls=2))
    for _ in range(3):
        spend(ledger, lost(0))
    with pytest.raises(OutOfBudget) as refused:
        spend(ledger, lost(0))
    assert cap_of(refused) == ("budget.limit_lost", {"calls": 2, "lost": 3})


def test_a_cached_reply_is_used_once_and_never_paid():
    ledger = Ledger(Budget())
    for first_use in (True, False):
        ledger.use(receipt(0.5), 1, cached=True, first_use=first_use)
    assert (ledger.used.calls, ledger.used.usd) == (1, 0.5)
    assert (ledger.spent().calls, ledger.spent().cached, ledger.spent().usd) == (0, 2, 0)


def test_one_model_without_a_price_leaves_the_total_unknown_but_not_the_others_shares():
    spent = Ledger(Budget(), [receipt(0.5), receipt(None, "cli", "proposer")]).spent()
    assert (spent.usd, [each.usd for each in spent.shares]) == (None, [0.5, None])


def test_the_minutes_include_those_before_a_resume():
    with pytest.raises(OutOfBudget) as refused:
        Ledger(Budget(minutes=1), seconds_before=61).check_time()
    assert cap_of(refused) == ("budget.limit_minutes", {"minutes": 1})
