import json
from pathlib import Path

import pytest

import promptvet
from support import Raw, arguments_of, right_when, tickets
from vetting import assert_refused, commit_all, git, held_out_requests, vet, with_models


@pytest.fixture
def edited(project, server):
    project.write("edit.md", "MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    return project


@pytest.fixture
def fixes_two(project):
    project.write("edit.md", "Route the ticket. MAGIC")
    with_models(project, lambda request: request.number > 1 or "MAGIC" in request.prompt)
    return project


def test_a_confirmed_edit_is_a_run_like_any_other(edited):
    result = promptvet.vet("experiment.yaml", prompts="edit.md")
    assert (result.verdict, result.winner.prompts) == ("confirmed", {"main": "MAGIC"})
    assert promptvet.show().challengers == result.challengers
    assert [each.command for each in promptvet.list_runs().runs] == ["vet"]
    edited.write("fresh.jsonl", tickets(range(200, 210)))
    assert promptvet.confirm(cases="fresh.jsonl").winner.holdout.cases == 50
    promptvet.clean(older_than=0)
    assert "edit.md" in edited.run("show").out


def test_only_the_best_challenger_meets_the_held_out_cases_even_if_it_trails(project, server):
    shares = {"Route the ticket.": 10, "fair": 7, "poor": 2}
    server.script = right_when(lambda request: request.number % 10 < shares[request.prompt])
    result = vet(project, *(f"--prompt={project.write(f'{each}.md', each).name}" for each in ("poor", "fair"))).json
    assert [(each["train"]["cases"], each["chosen"]) for each in result["challengers"]] == [(40, False), (40, True)]
    assert {each.prompt for each in held_out_requests(server)} == {"Route the ticket.", "fair"}
    assert result["verdict"] == "regressed"
    for report in ("report.md", "report.html"):
        assert "poor.md" in promptvet.report(out=report).read_text().replace("\\", "")


def test_a_fix_of_two_cases_is_no_worse_and_never_called_better(fixes_two):
    ran = fixes_two.run("vet", "experiment.yaml", "--prompt", "edit.md", "--no-worse")
    assert ran.code == 0
    assert arguments_of(promptvet.show().reasons, "verdict.fixes") == {"count": 2, "cases": "t000, t001"}
    assert "t000, t001" in ran.out
    for text in (ran.out, promptvet.report(out="report.md").read_text()):
        assert "no worse" in text
        assert "better" not in text


def test_optimize_can_confirm_a_fix_as_no_worse(fixes_two):
    fixes_two.variants("MAGIC")
    result = fixes_two.optimize("--no-worse").json
    assert (result["verdict"], result["claim"]) == ("confirmed", "no_worse")


def test_both_claims_about_one_edit_rest_on_the_same_replies_and_bounds(fixes_two, server):
    strict = vet(fixes_two, "--prompt", "edit.md").json
    server.requests.clear()
    lenient = vet(fixes_two, "--prompt", "edit.md", "--no-worse").json
    assert (strict["verdict"], lenient["verdict"]) == ("inconclusive", "confirmed")
    assert (lenient["gain"], len(server.requests)) == (strict["gain"], 1)
    assert fixes_two.run("export", strict["run"], "--to", "out").code == 1


def test_a_proven_loss_is_not_erased_by_asking_for_less(project, server):
    project.write("edit.md", "edit")
    project.configure(confirm={"margin": 0.5})
    server.script = right_when(lambda request: request.prompt != "edit" or request.number % 5)
    verdicts = [vet(project, "--prompt", "edit.md", *flags).json["verdict"] for flags in ([], ["--no-worse"])]
    assert verdicts == ["regressed", "regressed"]


def test_a_few_ties_in_macro_f1_prove_no_margin(edited, server):
    server.script = right_when(lambda request: True)
    edited.write("holdout.jsonl", tickets(range(100, 106)))
    edited.configure(objective="macro_f1")
    assert vet(edited, "--prompt", "edit.md", "--no-worse").json["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    "quotation",
    ["Say ticket number {} needs a team.", 'Q: "Ticket-number {}: needs a team"', "tiket number {} need a team"],
)
def test_held_out_cases_that_an_edit_quotes_prove_nothing(project, server, quotation):
    project.write("edit.md", "\n".join(quotation.format(n) for n in range(100, 115)))
    server.script = right_when(lambda request: request.number >= 100 and str(request.number) in request.prompt)
    result = vet(project, "--prompt", "edit.md").json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("inconclusive", 25)


@pytest.mark.parametrize("arguments", [["--prompt", "prompt.md"], ["--model", "twin"]])
def test_the_baseline_under_another_name_gets_no_look(project, server, arguments):
    project.configure(models=project.settings["models"] | {"twin": project.model("main")})
    assert vet(project, "--no-worse", *arguments).json["verdict"] == "unchanged"
    assert held_out_requests(server) == []


def test_trying_on_train_costs_no_look_and_exports_nothing(edited, server):
    ran = vet(edited, "--prompt", "edit.md", "--train-only")
    assert (ran.code, ran.json["challengers"][0]["gain"]["mean"], held_out_requests(server)) == (1, 1, [])
    assert edited.run("export", "--to", "out", "--unconfirmed").code == 1
    assert "Tried on train" in promptvet.report(out="report.md").read_text()
    assert vet(edited, "--prompt", "edit.md").json["gain"]["alpha"] == 0.05


def test_it_says_what_a_worn_look_can_confirm_and_as_many_new_cases_restore_it(edited):
    vet(edited, "--prompt", "edit.md")
    edited.write("edit.md", "Route it.")
    vet(edited, "--prompt", "edit.md", "--no-worse", "--train-only")
    notes = arguments_of(promptvet.show().warnings, "vet.outlook")["notes"]
    assert arguments_of(notes, "vet.look") == {"number": 2, "cases": 40, "alpha": 0.025}
    assert arguments_of(notes, "vet.restore_at_half") == {"alpha": 0.05}
    assert arguments_of(promptvet.show().reasons, "advice.add_cases")["needed"] == 32
    edited.write("holdout.jsonl", tickets(range(100, 180)))
    assert vet(edited, "--prompt", "edit.md").json["gain"]["alpha"] == 0.05


def test_a_resume_pays_for_nothing_twice_and_needs_the_same_options(edited, server):
    script = server.script
    server.script = lambda request: Raw(401) if request.number >= 100 else script(request)
    ran = vet(edited, "--prompt", "edit.md")
    assert ran.code == 3
    assert "promptvet vet experiment.yaml --prompt edit.md --resume" in ran.err
    server.script = script
    assert_refused(edited, ["--prompt", "edit.md", "--no-worse", "--resume"], "--no-worse changed")
    assert vet(edited, "--prompt", "edit.md", "--resume").code == 0
    assert server.requests == held_out_requests(server)


@pytest.mark.slow
def test_one_part_of_your_own_agents_prompt_can_be_replaced(project):
    project.write("agent.py", "def run(request):\n    return request['prompts']['tone']")
    for name, text in {"tone.md": "unsure", "edit.md": "billing"}.items():
        project.write(name, text)
    project.configure(prompt={"task": "prompt.md", "tone": "tone.md"}, agent={"python": "agent.py:run"})
    assert_refused(project, ["--prompt", "edit.md"], "write PART=edit.md")
    result = vet(project, "--prompt", "tone=edit.md").json
    assert (result["verdict"], result["winner"]["prompts"]["task"]) == ("confirmed", "Route the ticket.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to compare"),
        (["--model", "mian"], 'Did you mean "main"?'),
        (["--model", "nobody/model"], "--model: "),
        (["--prompt", "absent.md"], "absent.md"),
        (["--prompt", "tone=leak.md"], 'no part "tone"'),
        (["--prompt", "leak.md"], "leak.md:1: {{expected}}: would show the model"),
        (["--against", "HEAD"], "is in no git repository"),
        (["--against", "HEAD", "--baseline", "f.json"], "Give one of the two"),
    ],
)
def test_a_mistake_is_refused_before_any_call(project, arguments, message):
    project.write("leak.md", "Say {{expected}}")
    assert_refused(project, arguments, message)


def test_a_budget_that_cannot_finish_is_refused(edited):
    edited.configure(budget={"calls": 159})
    assert_refused(edited, ["--prompt", "edit.md"], "at least 160")


@pytest.mark.parametrize("revision", ["nowhere", "--all", "", "HEAD:prompt.md"])
def test_a_bad_revision_is_refused(project, git_identity, revision):
    commit_all()
    assert_refused(project, [f"--against={revision}"], "there is no revision")


def test_a_prompt_that_git_does_not_have_is_refused(project, git_identity, tmp_path_factory):
    project.write(".gitignore", "prompt.md")
    commit_all()
    assert_refused(project, ["--against", "HEAD"], "prompt.md is not in git as of HEAD")
    (outside := tmp_path_factory.mktemp("outside") / "prompt.md").write_text("Route it.")
    project.configure(prompt=str(outside))
    commit_all()
    assert_refused(project, ["--against", "HEAD"], "is outside the git repository")


def test_line_ends_are_no_edit(project, server, git_identity):
    project.write("prompt.md", "Route\nthe ticket.\n")
    commit_all()
    project.write("prompt.md", "\ufeffRoute\r\nthe ticket.\r\n")
    assert vet(project, "--against", "HEAD").json["verdict"] == "unchanged"


def test_against_a_revision_an_alias_means_the_model_of_that_time(project, server, git_identity):
    project.configure(params={"temperature": 1})
    commit_all()
    project.configure(models={"main": project.model("newer")}, params={"temperature": 0})
    server.script = right_when(lambda request: request["model"] == "newer")
    assert vet(project, "--against", "HEAD").json["verdict"] == "confirmed"
    assert "Next: merge your change" in project.run("show").out
    commit_all()
    assert project.run("confirm", "--cases", project.write("fresh.jsonl", tickets(range(200, 205)))).code == 0
    assert {(each["model"], each["temperature"]) for each in server.requests} == {("main", 1), ("newer", 0)}


def test_exporting_a_vetted_edit_keeps_its_comments_and_passes_the_check(edited, server, git_identity):
    edited.write("prompt.yaml", "- {role: system, content: Route.}\n")
    edited.write("first.yaml", "- {role: system, content: MAGIC}\n")
    edited.configure(prompt="prompt.yaml", export={"to": "."}, confirm={"margin": 0.2})
    vet(edited, "--prompt", "first.yaml")
    edited.run("export")
    commit_all()
    edited.write("prompt.yaml", by_hand := "# Why\n- {role: system, content: More MAGIC}\n")
    assert edited.run("export", "--check").code == 1
    vet(edited, "--against", "HEAD", "--no-worse")
    assert [edited.run("export", *flags).code for flags in ([], ["--check"])] == [0, 0]
    assert Path("prompt.yaml").read_text() == by_hand


def test_a_saving_is_stated_and_a_merged_export_changes_the_experiments_model(project, git_identity):
    with_models(project, lambda request: request["model"] != "small")
    commit_all()
    result = vet(project, "--model", "medium", "--model", "small", "--no-worse").json
    assert result["saving"]["percent"] == 90
    assert result["saving"]["usd_per_1000"] == pytest.approx(9 * result["challengers"][0]["usd_per_1000"], rel=0.1)
    assert "90% less" in project.run("show").out
    project.run("export", "--to", "prompts", "--git-branch", "cheaper", "--update-experiment")
    assert git("log", "-1", "--format=%s", "cheaper") == "Vet experiment: confirmed, 90% cheaper and no worse\n"
    assert "model: medium\n" in git("show", "cheaper:experiment.yaml")
    assert json.loads(git("show", "cheaper:prompts/promptvet.json"))["claim"] == "no_worse"


def test_eval_warns_until_the_experiment_names_the_exported_model(project):
    with_models(project)
    vet(project, "--model", "medium", "--no-worse")
    assert "--update-experiment" in project.run("export", "--to", "prompts").out
    (warning,) = promptvet.evaluate("experiment.yaml", cache=False).warnings
    assert (warning.kind, warning.arguments["shipped"]) == ("export.other_model", "openai/medium")
    project.run("export", "--to", "prompts", "--update-experiment")
    assert project.eval("--no-cache").json["warnings"] == []


@pytest.mark.mlflow
def test_it_is_logged_to_mlflow(edited):
    assert vet(edited, "--prompt", "edit.md").json["mlflow"]["run_id"]


def test_an_unknown_model_is_refused_for_an_agent_that_names_none(project, server):
    project.configure(agent={"url": server.url}, model=None, models=None)
    ran = project.run("vet", "experiment.yaml", "--model", "mian")
    assert (ran.code, server.requests) == (2, [])
    assert 'there is no model "mian"' in ran.err
