from pathlib import Path

import pytest


def add(project, *arguments):
    return project.run("cases", "add", "experiment.yaml", "--input", "a new question", *arguments)


@pytest.fixture(params=["c.csv", "c.jsonl"])
def cases(project, request):
    rows = [{"input": f"q{n}", "expected": "a", "policy": "p", "avoid": "x" * (n % 2)} for n in range(6)]
    table = "".join(",".join(row) + "\n" for row in [rows[0], *(row.values() for row in rows)])
    project.configure(cases=request.param)
    return project.write(request.param, table if request.param == "c.csv" else rows)


@pytest.mark.parametrize("field", ["policy", "avoid"])
def test_a_case_without_a_field_of_the_prompt_is_refused(project, cases, field):
    project.write("prompt.md", f"Mind {{{{{field}}}}}.")
    stored = cases.read_bytes()
    ran = add(project, "--expected", "a")
    assert (ran.code, cases.read_bytes()) == (2, stored)
    assert f'has no "{field}", which the prompt needs' in ran.err


@pytest.mark.parametrize("field", ["policy=p", "Policy=p", "policy="])
def test_a_field_that_is_given_is_taken_even_if_empty(project, cases, field):
    project.write("prompt.md", "Mind {{policy}}.")
    assert add(project, "--expected", "a", "--field", field).code == 0


def test_a_case_that_a_metric_for_all_cases_would_pass_over_is_refused(project, cases):
    project.configure(metrics={"correct": {"type": "equals"}, "cites": {"type": "contains", "value": "{{policy}}"}})
    assert 'has no "policy", which the metric "cites" needs' in add(project, "--expected", "a").err
    assert "Give `--expected VALUE`" in add(project, "--field", "policy=p").err
    assert add(project, "--field", "policy=p", "--expected", "").code == 0


def test_a_metric_for_some_cases_needs_nothing(project, cases):
    project.configure(metrics={"correct": {"type": "equals"}, "safe": {"type": "not-contains", "value": "{{avoid}}"}})
    assert add(project, "--expected", "a").code == 0


def test_an_own_agents_prompt_needs_only_what_the_cases_have(project, cases):
    Path("prompt.md").write_text("Mind {{policy}} on {{today}}.")
    project.configure(agent={"url": project.server.url})
    assert add(project, "--expected", "a").code == 2
    assert add(project, "--expected", "a", "--field", "policy=p").code == 0
