import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import promptvet
from fakes import attempt, evaluation_of, scoring_with
from promptvet.evaluation.summary import summarize
from promptvet.records import CaseResult
from promptvet.runs.journal.hiding import HiddenCases, is_hidden
from promptvet.runs.journal.store import open_journal
from promptvet_metrics import Case
from reports import STORIES, play
from stored.restoring import restore


@given(st.lists(st.tuples(st.sampled_from("ABCDE"), st.booleans(), st.sampled_from([0, 0.5, 1])), max_size=8))
def test_a_slice_loses_its_name_only_if_it_is_one_hidden_cases_own_and_keeps_its_figures(rows):
    results, hidden_ids = [], set()
    for number, (city, is_held_out, score) in enumerate(rows):
        case = Case(f"c{number}", f"question {number}", "answer", {"city": city})
        results.append(CaseResult(case, (attempt(case, score, slices=case.fields, group=case.id),), {}))
        if is_held_out:
            hidden_ids.add(case.id)
    hidden = HiddenCases(
        hidden_ids,
        [result for result in results if result.case.id in hidden_ids],
        [result for result in results if result.case.id not in hidden_ids],
    )
    whole = summarize(evaluation_of(results), scoring_with(), ["city"])
    visible = hidden.summary(whole)

    cities = [city for city, _, _ in rows]
    private = {city for city, is_held_out, _ in rows if is_held_out and cities.count(city) == 1}
    assert set(cities) - visible.slices["city"].keys() == private
    assert list(visible.slices["city"].values()) == list(whole.slices["city"].values())
    attempts = hidden.evaluation(evaluation_of(results)).attempts
    assert {found.id for found in attempts if is_hidden(found)} == hidden_ids
    assert [found.score for found in attempts] == [score for _, _, score in rows]


def test_no_part_of_a_visible_run_has_a_hidden_cases_text(project):
    result = play(project, "vet", STORIES["vet", "vetoed"])
    with open_journal() as journal:
        run = journal.run(result.run)

    def quoted(value):
        return [number for number in range(100, 120) if f"ticket number {number}".encode() in pickle.dumps(value)]

    assert (len(quoted(run)), quoted(run.visible()), quoted(run.final_attempts())) == (20, [110], [110])


def test_the_later_failures_of_a_large_eval_are_hidden_too(project):
    result = promptvet.evaluate("experiment.yaml", split="all")
    with open_journal() as journal:
        run = journal.run(result.run)
        run.hidden = ["t139"]
        journal.save_finished(run)
        failures = journal.failed_attempts(run.id, skip=78, limit=5)
    assert [(failure.id, is_hidden(failure)) for failure in failures] == [("t138", False), ("t139", True)]


@pytest.mark.parametrize("name", ["release-1-routing", "release-2-routing"])
def test_a_verdict_that_a_release_stored_is_hidden_and_can_be_revealed(project, name):
    restore(name, project.folder)
    run = next(row.run for row in promptvet.list_runs().runs if row.outcome == "confirmed")
    hidden, revealed = (promptvet.report(run, out="r.html", reveal=flag).read_text("utf-8") for flag in (False, True))
    assert ("ticket number 101" in hidden, "ticket number 101" in revealed) == (False, True)
