import pytest

from support import tickets


@pytest.mark.parametrize("command", ["validate", "eval", "optimize"])
class TestEveryCommandStopsBeforeAnyCall:
    def test_a_mistyped_key(self, project, command):
        project.write("experiment.yaml", (project.folder / "experiment.yaml").read_text() + "budget:\n  cals: 5\n")
        lines = len((project.folder / "experiment.yaml").read_text().splitlines())
        project.refuses(f'experiment.yaml:{lines}: budget.cals: unknown key. Did you mean "calls"?', command=command)

    def test_a_missing_file(self, project, command):
        project.configure(prompt="promt.md")
        project.refuses("experiment.yaml:1: prompt", "promt.md: no such file", "correct the path", command=command)

    @pytest.mark.parametrize(
        ("name", "text"), [("c.csv", ""), ("c.csv", "input,expected\n"), ("c.json", "[]"), ("c.yaml", "# none\n")]
    )
    def test_an_empty_case_file(self, project, command, name, text):
        project.write(name, text)
        project.configure(cases=name)
        project.refuses(name, "holds no cases", "Add rows", command=command)

    def test_a_placeholder_with_no_column(self, project, command):
        project.write("prompt.md", "Answer as {{persona}}.")
        project.refuses("prompt.md:1: {{persona}}", "no column", "Add it", command=command)

    def test_an_unset_api_key(self, project, command):
        project.configure(models={"main": project.model("main", api_key_env="NO_SUCH_KEY")})
        project.refuses("models.main", "NO_SUCH_KEY is not set", "export NO_SUCH_KEY", command=command)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": {"m": {"type": "equals", "wieght": 2}}}, 'metrics.m.wieght: unknown key. Did you mean "weight"'),
        ({"metrics": {"m": {"type": "equals", "weight": -1}}}, "metrics.m.weight: must be greater"),
        ({"metrics": {"m": "equals"}}, "needs a type"),
        ({"metrics": {"m": {"type": "equals", "value": "{{answer}}"}}}, "applies to no case"),
        ({"metrics": {"m": {"type": "equals", "weight": 0}}}, "metrics: none has a weight"),
        ({"metrics": {"m": {"type": "python", "value": "none.py:f"}}}, "none.py does not exist"),
        ({"metrics": None}, "metrics: is required"),
        ({"model": None}, "model: is required"),
        ({"model": "mian"}, 'Did you mean "main"?'),
        ({"model": "openai/gpt-4o-mini"}, "OPENAI_API_KEY is not set"),
        ({"models": {"main": {"name": "x", "base_ur": "y"}}}, 'Did you mean "base_url"?'),
        ({"models": {"main": {"name": "x", "base_url": "localhost:80"}}}, "is not a URL"),
        ({"budget": {"usd": 5}}, "has no price"),
        ({"objective": "pass^3"}, "run.repeat: 3"),
        ({"objective": "best"}, "write score, pass_rate"),
        ({"search": {"keep": ["absent"]}}, "search.keep[0]: is not in the prompt"),
        ({"search": {"params": {"top_p": 1}}}, "a list of choices"),
        ({"cases": {"train": "train.jsonl"}}, "`train` and `holdout`"),
        ({"cases": {"path": "train.jsonl", "slices": ["kind"]}}, 'no case has "kind"'),
        ({"cases": {"path": "train.jsonl", "holdout": 0}}, "no held-out case"),
        ({"agent": {"python": "agent.py"}}, "file.py:function"),
    ],
)
def test_a_mistake_is_named(project, settings, message):
    project.configure(**settings)
    project.refuses("experiment.yaml:", message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmodel: b\n", 'experiment.yaml:2: the key "model" is repeated'),
        ("metrics:\n  m: {value: {{expected}}}\n", "experiment.yaml:2: a value that starts with {{ needs quotes"),
        ("a: [\n", "experiment.yaml:2:"),
        ("", "is not an experiment"),
    ],
)
def test_broken_yaml(project, text, message):
    project.write("experiment.yaml", text)
    project.refuses(message)


def test_mistakes_are_reported_together(project):
    project.configure(prompt="none.md", cases="none.csv", metrics={"m": {"type": "equal"}})
    project.refuses("none.md", "none.csv", '"equal"')


def test_a_key_pasted_into_the_file_is_not_repeated(project):
    project.configure(models={"main": project.model("main", api_key_env="sk-secret")})
    assert "sk-secret" not in project.refuses("never the key itself")


@pytest.mark.parametrize("field", ["expected", "label"])
def test_the_prompt_cannot_show_the_answer(project, field):
    project.write("cases.jsonl", tickets(range(9), label=str))
    project.write("prompt.md", f"Say {{{{{field}}}}}")
    project.configure(cases={"path": "cases.jsonl", "columns": {"expected": "label"}})
    project.refuses("would show the model what is expected")


def test_free_form_values_are_json_and_labels_stay_text(project, server):
    text = (
        (project.folder / "experiment.yaml").read_text().replace("type: equals", "type: one-of\n    value: [no, 1.10]")
    )
    project.write("experiment.yaml", text + "params: {temperature: 0.70, logprobs: True, stop: [no]}\n")
    server.script = lambda request: "no" if request.number % 2 else "1.10"
    assert project.eval().json["summary"]["score"] == 1
    assert [server.requests[0][key] for key in ("temperature", "logprobs", "stop")] == [0.7, True, ["no"]]
