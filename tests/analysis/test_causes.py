"""Where the diagnosis puts the blame, on made-up replies."""

import pytest

from fakes import attempt
from promptvet.config.prompts import Candidate
from promptvet.evaluation.diagnosis import diagnose
from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.scoring import Scoring
from promptvet.records import Evaluation, MetricResult, Step
from promptvet_metrics import Case, Transcript
from promptvet_metrics.text import Contains
from support import tool_call

METRICS = {"fact": Contains(type="contains")}
CASE = Case("a", "运费多少", "包邮")


def diagnosis(cases, *candidates, own_agent=False, metrics=METRICS, others_cases=None):
    """Each candidate is a list of replies, one for each case. The first is diagnosed."""
    scoring = Scoring(
        shared_metrics=metrics,
        case_metrics={},
        metric_by_name=metrics,
        judged=[],
        judge_models=[],
        vetoes={},
        objective=Objective("score"),
        pass_threshold=1,
        tools=[],
        has_own_agent=own_agent,
    )

    def result(case, reply):
        transcript = Transcript(reply) if isinstance(reply, str) else reply
        marks = scoring.mark(case, transcript, None)
        scored = attempt(
            case,
            scoring.total(case, marks).score,
            output=transcript.output,
            messages=list(transcript.messages),
            content=f"{case.input} {case.expected}",
            metrics={
                name: MetricResult(score=mark.score, passed=mark.passed, reason=mark.reason, judges={})
                for name, mark in marks.items()
            },
            steps=(Step(case, transcript, marks),),
        )
        return scoring.case_result(case, [scored])

    def evaluation(cases, replies):
        results = {case.id: result(case, reply) for case, reply in zip(cases, replies, strict=True)}
        return Evaluation(Candidate({"main": "Answer."}), results)

    diagnosed, *others = candidates
    others_attempts = [evaluation(others_cases or cases, replies).attempts for replies in others]
    return diagnose(evaluation(cases, diagnosed), others_attempts, scoring)


def where(*replies, case=CASE, **options):
    (cause,) = diagnosis([case], *([reply] for reply in replies), **options)
    return cause.where


def after_a_search(result):
    call = {"role": "assistant", "tool_calls": [tool_call("search")]}
    return Transcript("不知道", messages=[call, {"role": "tool", "tool_call_id": "1", "content": result}])


def test_a_case_that_another_candidate_passes_is_the_prompts_fault():
    assert where(after_a_search("Error: timed out"), "包邮") == "prompt"


def test_a_tool_that_fails_is_at_fault_unless_the_case_planned_it():
    assert where(after_a_search("Error: timed out")) == "rule_or_tool"
    planned = Case("a", "包邮吗", "包邮", fields={"tool_faults": {"search": "timeout"}})
    assert where(after_a_search("Error: timed out"), case=planned) == "prompt"


@pytest.mark.parametrize(("retrieved", "at_fault"), [("本店十点开门", "knowledge"), ("全场包邮", "prompt")])
def test_the_knowledge_is_at_fault_only_if_the_fact_was_not_retrieved(retrieved, at_fault):
    assert where(after_a_search(retrieved)) == at_fault


def test_it_takes_three_candidates_with_one_answer_to_doubt_the_case():
    assert where("十元", "十元") == "prompt"
    assert where("十元", "十元", "十元") == "case"
    assert where("十元", "十元", "八元") == "prompt"


def test_a_failure_that_no_prompt_moves_is_blamed_on_code_only_if_there_is_some():
    assert where("十元", "九元", "八元", own_agent=True) == "rule_or_tool"
    assert where("十元", "九元", "八元") == "prompt"


def test_one_reply_to_many_cases_casts_no_doubt_on_them_and_the_largest_cause_comes_first():
    cases = [Case(name, f"question {name}", f"fact {name}") for name in "abcdef"]
    replies = ["another fact", "No.", "No.", "No.", "No.", "fact f"]
    refused, doubted = diagnosis(cases, replies, replies, replies, own_agent=True)
    assert {refused.where: refused.cases, doubted.where: doubted.cases} == {"rule_or_tool": list("bcde"), "case": ["a"]}
    assert [example.id for example in refused.examples] == list("bcd")
    assert refused.metrics == ["fact"]


def test_a_pass_from_before_the_case_was_edited_is_no_evidence():
    earlier = [Case("a", "运费多少", "十元")]
    assert where(after_a_search("Error: timed out"), "十元", others_cases=earlier) == "rule_or_tool"


def test_a_text_that_the_answer_must_not_hold_is_no_missing_fact():
    assert (
        where(after_a_search("本店十点开门"), metrics={"sure": Contains(type="not-contains", value="不知道")})
        == "prompt"
    )
