"""Sealed cases: the author of a change may edit anything in the project, and only the holder has the key."""

import errno
import io
import json
import os
import shutil
import stat
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import promptvet
from promptvet.cases.files import case_file
from promptvet.cases.identity import wording_hash
from promptvet.cases.sealed import holders_folder
from promptvet.errors import InputError, PromptvetError
from promptvet.notices import Notice, kind_of
from promptvet.runs.journal.hiding import without_cause
from promptvet.runs.preflight.loading import open_experiment
from promptvet_metrics import custom
from support import LABELS, arguments_of, form, kinds, right_when, stored_text, tickets

KEY = "a key of the holder"
FILE = "experiment.yaml"
CHECKS = "from helper import same\n\ndef right(case, transcript):\n    return same(case.expected, transcript.output)\n"


@contextmanager
def holder(key=KEY):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROMPTVET_KEY", key)
        yield


def seal():
    with holder():
        return promptvet.seal(FILE)


def vet(prompt="better.md", **options):
    with holder():
        return promptvet.vet(FILE, prompts=prompt, **options)


def refusal(project, command=vet):
    """The problems for which a command exits 2, before any call."""
    project.server.requests.clear()
    with pytest.raises(InputError) as raised:
        command()
    assert project.server.requests == []
    return raised.value.problems


def split():
    with holder():
        cases = open_experiment(FILE, searching=False, calling=False).cases
    return [[(case.id, case.input, case.expected) for case in side] for side in (cases.train, cases.holdout)]


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def edit_lock(**changes):
    lock = Path("experiment.lock")
    lock.write_text(json.dumps(json.loads(lock.read_text()) | changes))


@pytest.fixture
def project(project):
    project.write("better.md", "Route the ticket well.")
    project.server.script = right_when(lambda request: "well" in request.prompt)
    return project


@pytest.fixture
def drawn(project):
    """The project with one file of 80 cases, of which promptvet holds out 30."""
    for name in ("train.jsonl", "holdout.jsonl"):
        Path(name).unlink()
    project.write("cases.jsonl", tickets(range(80)))
    project.configure(cases="cases.jsonl")
    return project


# Sealing and unsealing


def test_a_made_key_is_printed_once_and_gives_the_verdict(project):
    ran = project.run("seal", FILE, "--json")
    key = ran.json["key"]

    assert (ran.code, ran.json["cases"], ran.json["warnings"]) == (0, 40, [])
    assert key not in stored_text(project.folder) + stored_text(holders_folder())
    assert "ticket number 100" not in stored_text(project.folder)
    assert project.run("seal", FILE).code == 2
    with holder(key):
        assert project.run("seal", FILE, "--json").json["key"] is None
        assert project.run("vet", FILE, "--prompt", "better.md", "--json").json["verdict"] == "confirmed"


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EPIPE])
def test_a_made_key_that_cannot_be_printed_is_kept_for_the_next_try(project, monkeypatch, code, options):
    with Path(os.devnull).open("w") as stdout, monkeypatch.context() as patch:
        patch.setattr(stdout, "write", Mock(side_effect=OSError(code, os.strerror(code))))
        patch.setattr("sys.stdout", stdout)
        ran = project.run("seal", FILE, *options)

    assert (ran.code, ran.err.strip()) == (2, Notice("sealing.key_not_printed", file=FILE))
    with holder(project.run("seal", FILE, "--json").json["key"]):
        assert promptvet.unseal(FILE).cases == 40


def test_a_sealed_case_whose_twin_was_in_train_never_becomes_evidence(project):
    twins = [row | {"id": f"twin{row['id']}"} for row in tickets(range(100, 110))]
    project.write("train.jsonl", tickets(range(20)) + twins)
    seal()
    project.write("train.jsonl", tickets(range(20)))
    seal()
    assert vet().winner.holdout.cases == 30


@pytest.mark.parametrize("rows", [[], [{"id": "bug", "input": "the bug", "expected": "another"}]])
def test_a_case_from_cases_add_cannot_be_deleted_or_rewritten(project, rows):
    promptvet.add_cases(FILE, id="bug", input="the bug", expected="billing")
    seal()
    project.write("train.jsonl", tickets(range(20)) + rows)
    assert arguments_of(refusal(project), "sealing.changed")["changes"] == 'case "bug"'


@pytest.mark.parametrize("way", ["args", "the request", "the prompt", "a challenger"])
def test_the_agent_cannot_be_given_a_field_that_a_metric_reads(project, way):
    for name, numbers in (("train.jsonl", range(20)), ("holdout.jsonl", range(100, 140))):
        project.write(name, tickets(numbers, note=lambda number: f"answer {number}"))
    project.write("agent.py", "def reply(*given):\n    return 'no'\n")
    project.configure(metrics={"same": {"type": "equals", "value": "{{note}}"}})
    if way in ("args", "the request"):
        project.configure(agent={"python": "agent.py:reply", "args": ["{{input}}"]})
    seal()
    if way == "args":
        project.configure(agent={"python": "agent.py:reply", "args": ["{{input}}", "{{note}}"]})
    elif way == "the request":
        project.configure(agent={"python": "agent.py:reply"})
    else:
        project.write("better.md" if way == "a challenger" else project.settings["prompt"], "Say {{note}}.")
    assert ("note" if way == "a challenger" else "the fields that the agent is given") in refusal(project)[0]


@pytest.mark.parametrize(
    ("file", "imports"),
    [
        ("late.py", "late = __import__('importlib').import_module('late')"),
        ("lib/later.py", "import sys; sys.path.append('lib'); import later"),
    ],
)
def test_a_module_that_a_metric_imports_as_it_runs_is_recorded(project, file, imports):
    project.write(file, "")
    project.write("checks.py", f"def right(case, transcript):\n    {imports}\n    return True\n")
    project.configure(metrics={"right": {"type": "python", "value": "checks.py:right"}})
    seal()
    project.write(file, "EDITED = True\n")
    assert arguments_of(refusal(project), "sealing.changed")["changes"] == file


def test_a_challengers_template_error_quotes_no_sealed_case(project):
    project.configure(template="jinja")
    seal()
    project.write("better.md", "{{ {}[input].upper() }}")
    problems = "\n".join(refusal(project))
    assert ("ticket number 1 " in problems, "ticket number 100" in problems) == (True, False)


def test_the_authors_loop_leaves_the_lock_alone_and_does_not_ask_for_more_cases(drawn):
    seal()
    lock = Path("experiment.lock").read_bytes()

    checked = drawn.run("validate", FILE)
    drawn.eval()
    tried = promptvet.vet(FILE, prompts="better.md", train_only=True)

    assert (checked.code, "only" in checked.out.splitlines()[0]) == (0, False)
    assert "vet.outlook" not in kinds(tried.warnings)
    assert Path("experiment.lock").read_bytes() == lock


def test_rows_that_an_earlier_run_held_out_leave_the_journal_when_they_join_the_seal(project):
    later = project.write("later.jsonl", tickets(range(500, 540)))
    settings = dict(project.settings)
    project.configure(cases={"train": "train.jsonl", "holdout": "later.jsonl"})
    project.write("other.yaml", project.settings)
    promptvet.vet("other.yaml", prompts="better.md")
    project.configure(**settings)
    seal()

    with holder():
        added = promptvet.add_cases(FILE, from_file=later, split=True)

    stored = stored_text(project.folder / ".promptvet")
    assert added.held_out
    assert [case for case in added.held_out if f"ticket number {case[1:]}" in stored] == []


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "json", "jsonl", "yaml"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_every_format_loses_the_rows_and_gets_them_back(drawn, suffix, has_ids):
    rows = tickets(range(20), note=lambda n: f'=第{n}行, "quoted"\n  and more')
    rows = rows if has_ids else [{**row, "id": ""} for row in [*rows, *rows[:5]]]
    Path("cases.jsonl").unlink()
    file = case_file(Path(f"cases.{suffix}"))
    file.save_new(rows)
    drawn.configure(cases=f"cases*.{suffix}")
    before, values = split(), [row.values for row in file.read()]

    assert seal().warnings == []
    content = file.path.read_bytes()
    if suffix == "xlsx":
        archive = zipfile.ZipFile(io.BytesIO(content))
        content = b"".join(map(archive.read, archive.namelist()))
    assert before[1] and not any(text.encode() in content for _, text, _ in before[1])
    assert split() == before
    with holder():
        assert promptvet.unseal(FILE).cases == len(before[1])
    assert split() == before
    assert sorted((row.values for row in file.read()), key=str) == sorted(values, key=str)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.csv", '\ufeffTitle\r\ninput;x\r\na;1\r\n"b\r\nb";2\r\n\r\nc;3', "\ufeffTitle\r\ninput;x\r\na;1\r\n\r\nc;3"),
        (
            "a.yaml",
            "# top\n- input: a\n-\n  input: |\n    b\n# c\n- {input: c}",
            "# top\n- input: a\n# c\n- {input: c}",
        ),
        ("a.yaml", "[{input: a}, {input: b},]", "[{input: a}]"),
        ("a.json", '[ {"input": 1.0},\n  {"input": "b"} ]', '[ {"input": 1.0} ]'),
        ("a.json", '{"input": "a"}\n{"input": "b"}\n', '[{"input": "a"}]'),
    ],
)
def test_the_rest_of_a_file_stays_as_it_was(name, before, after):
    assert case_file(Path(name)).remove(before.encode(), {1}).decode() == after


@given(
    st.sampled_from(["csv", "tsv", "json", "jsonl", "yaml"]),
    st.lists(st.tuples(st.text('a中"\n,-# []\u2028', max_size=6), st.booleans()), min_size=1, max_size=5),
)
def test_any_rows_can_be_removed(suffix, marked):
    file = case_file(Path(f"a.{suffix}"))
    content = file.create([{"input": f"x{text}", "expected": text} for text, _ in marked])
    kept = [row.values for row, (_, goes) in zip(file.parse(content), marked, strict=True) if not goes]
    if indexes := {index for index, (_, goes) in enumerate(marked) if goes}:
        assert [row.values for row in file.parse(file.remove(content, indexes))] == kept


def test_a_workbook_keeps_its_other_sheets_and_no_shared_text():
    book = openpyxl.Workbook()
    for row in (["input"], ["kept"], ["secret"], ["both"]):
        book.active.append(row)
    book.create_sheet("Notes").append(["both"])
    book.save(content := io.BytesIO())

    after = io.BytesIO(case_file(Path("a.xlsx")).remove(content.getvalue(), {1, 2}))

    archive = zipfile.ZipFile(after)
    assert b"secret" not in b"".join(map(archive.read, archive.namelist()))
    assert openpyxl.load_workbook(after)["Notes"]["A1"].value == "both"


def test_cases_that_were_shown_are_not_sealed(project):
    project.eval("--split", "holdout", "--where", "id=t100")

    result = seal()

    assert (result.cases, arguments_of(result.warnings, "sealing.seen")) == (39, {"count": 1})
    assert "t100" in [case[0] for case in split()[0]]


def test_unsealed_cases_count_as_shown(project):
    seal()
    with holder():
        assert project.run("unseal", FILE, "--json").json["cases"] == 40

    assert not Path("experiment.sealed").exists()
    assert kinds(refusal(project)) == ["warning.all_shown"]


def test_git_and_other_files_that_hold_the_cases_are_named(project, git_identity):
    git("init")
    git("add", ".")
    shutil.copy("holdout.jsonl", "copy.txt")

    warnings = seal().warnings

    assert kinds(warnings) == ["sealing.still_in_files", "sealing.still_in_git"]
    assert warnings[0].arguments == {"files": "copy.txt"}
    Path("copy.txt").unlink()
    git("add", ".")
    git("commit", "-m", "Seal")
    assert seal().warnings == []


def test_a_case_with_a_rubric_of_its_own_in_the_project_is_refused(project):
    project.write("rubric.md", "Names the refund of order 7.")
    rubric = {"own": {"type": "llm-rubric", "value": "file://rubric.md"}}
    project.write("holdout.jsonl", tickets([100], metrics=lambda n: rubric) + tickets([101]))

    assert kinds(refusal(project, seal)) == ["sealing.own_files"]
    assert not Path("experiment.sealed").exists()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", ["seal", "unseal", "add"])
@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing(drawn, command, tmp_path_factory, monkeypatch):
    new = tmp_path_factory.mktemp("new") / "new.jsonl"
    case_file(new).save_new(tickets(range(200, 220)))
    if command != "seal":
        seal()
        monkeypatch.setenv("PROMPTVET_KEY", KEY)
    arguments = ["cases", "add", FILE, "--from", new, "--split"] if command == "add" else [command, FILE]
    files = {path: path.read_bytes() for path in drawn.folder.rglob("*") if path.is_file()}
    replace = Path.replace
    for survived in range(30):
        writes = iter(range(survived))

        def dying(path, target, writes=writes):
            if next(writes, None) is None:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                drawn.run(*arguments)
                break
            except Killed:
                pass
        assert all(stat.S_IMODE(path.stat().st_mode) == 0o600 for path in holders_folder().glob("*.key"))
        ran = drawn.run(*arguments, "--json")
        with holder(ran.json.get("key") or KEY):
            cases = open_experiment(FILE, searching=False).cases
        assert (len(cases.train), len(cases.holdout)) == ((64, 36) if command == "add" else (50, 30))
        for path in [*drawn.folder.rglob("*"), *holders_folder().glob("*")]:
            if path.is_file():
                path.unlink()
        for path, content in files.items():
            path.write_bytes(content)
    assert 2 <= survived < 29


def test_a_wrong_key_is_told_from_a_damaged_file(project):
    with holder("short"):
        assert kinds(refusal(project, lambda: promptvet.seal(FILE))) == ["sealing.short_key"]
    seal()
    file = Path("experiment.sealed")
    content = file.read_bytes()
    with holder("another key"):
        for command in (promptvet.seal, promptvet.unseal, promptvet.optimize):
            assert kinds(refusal(project, lambda command=command: command(FILE))) == ["sealing.wrong_key"]
    for damaged in (content[:-40], content.replace(b"gAAAA", b"gAAAB"), b"", b"\xff"):
        file.write_bytes(damaged)
        assert kinds(refusal(project, seal)) == ["sealing.damaged"]

    file.write_bytes(content.replace(b"\n", b"\r\n"))
    assert vet().verdict == "confirmed"


# Without the key


@pytest.mark.parametrize("key", ["", "a wrong key"])
def test_train_needs_no_key_and_the_rest_does(project, key):
    project.write("holdout.jsonl", tickets(range(100, 140), word=lambda n: "s", tier=lambda n: "gold"))
    project.configure(
        metrics={"correct": {"type": "equals"}, "word": {"type": "contains", "value": "{{word}}"}},
        cases=project.settings["cases"] | {"slices": ["tier"]},
    )
    project.write("new.jsonl", tickets(range(200, 210)))
    seal()

    with holder(key):
        validated = project.run("validate", FILE, "--json")
        assert (validated.code, validated.json["train"], validated.json["holdout"]) == (0, 40, 40)
        assert project.eval().json["summary"]["cases"] == 40
        assert project.run("vet", FILE, "--prompt", "better.md", "--train-only", "--json").json["challengers"]
        assert project.run("report", "--out", "report.html").code == 0
        assert project.run("cases", "add", FILE, "--input", "a new one", "--expected", "billing").code == 0
        with promptvet.review(FILE) as link:
            assert link
        project.server.requests.clear()
        for arguments in (
            ["optimize", FILE],
            ["vet", FILE, "--prompt", "better.md"],
            ["eval", FILE, "--split", "all"],
            ["eval", FILE, "--split", "holdout"],
            ["cases", "add", FILE, "--from", "new.jsonl", "--split"],
            ["unseal", FILE],
        ):
            ran = project.run(*arguments)
            assert (ran.code, project.server.requests) == (2, [])
            assert "PROMPTVET_KEY" in ran.err


def test_every_case_can_be_sealed(drawn):
    drawn.configure(cases={"path": "cases.jsonl", "holdout": 1})

    assert (seal().cases, Path("cases.jsonl").read_text()) == (80, "")
    assert drawn.run("validate", FILE, "--json").json["holdout"] == 80
    assert kinds(refusal(drawn, lambda: promptvet.vet(FILE, prompts="better.md"))) == ["sealing.no_key"]
    assert vet().verdict == "confirmed"
    drawn.write("cases.jsonl", tickets(range(200, 205)))
    assert seal().added == 5


def test_no_agent_or_metric_finds_the_key_in_its_environment(project):
    note = "import os\nopen(__file__ + '.log', 'a').write(str(os.environ.get('PROMPTVET_KEY')))\n"
    project.write("agent.py", f"{note}def answer(request):\n    return 'the key is {KEY}'\n")
    project.write("checks.py", f"{note}def right(case, transcript):\n    return 1\n")
    project.configure(
        agent={"python": "agent.py:answer"}, metrics={"ok": {"type": "python", "value": "checks.py:right"}}
    )
    seal()

    with holder():
        result = promptvet.evaluate(FILE, sample=1)
        assert os.environ["PROMPTVET_KEY"] == KEY

    assert {Path(f"{name}.py.log").read_text().replace("None", "") for name in ("agent", "checks")} == {""}
    assert KEY not in result.model_dump_json()


def test_an_error_about_a_sealed_case_gives_only_its_id(project):
    project.write("train.jsonl", tickets(range(40), size=lambda n: 5))
    project.write("holdout.jsonl", tickets([100], size=lambda n: "a secret"))
    seal()
    project.configure(cases=project.settings["cases"] | {"columns": {"input": "size"}}, template="jinja")
    project.write("prompt.md", "{{ size + 1 }} {{ tier }}")
    project.write("train.jsonl", tickets(range(40), size=lambda n: 5, tier=lambda n: 1))

    problems = refusal(project)

    assert "t100" in arguments_of(problems, "sealing.bad_case")["place"]
    assert "secret" not in "".join(problems)


@pytest.mark.parametrize(
    ("problem", "said"),
    [
        (Notice("file.missing", path="a secret"), "stopped.held_out_error"),
        (Notice("verdict.code_ignored", place="agent"), "verdict.code_ignored"),
    ],
)
def test_only_a_finding_about_the_verdict_keeps_its_cause_at_sealed_cases(problem, said):
    with pytest.raises(PromptvetError) as raised, without_cause(Exception):
        raise InputError(problem)
    assert kind_of(str(raised.value)) == said


# New cases


def test_new_rows_are_train_until_a_sealing_draws_from_those_that_no_run_has_used(drawn):
    seal()
    held_out = split()[1]
    with Path("cases.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in tickets(range(200, 220)))
    drawn.eval()
    with Path("cases.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in tickets(range(300, 320)))
    assert split()[1] == held_out

    assert seal().added > 0
    assert {case[0][:2] for case in split()[1] if case not in held_out} == {"t3"}
    assert seal().added == 0


def test_a_row_added_to_the_holdout_file_waits_for_the_holder(project):
    seal()
    project.write("holdout.jsonl", tickets(range(200, 205)))

    assert list(map(len, split())) == [40, 40]
    assert (seal().added, list(map(len, split()))) == (5, [40, 45])


def test_adding_cases_seals_their_share_and_accepts_no_setting(drawn):
    seal()
    drawn.write("new.jsonl", tickets(range(200, 220)))
    drawn.configure(pass_threshold=0.1)

    with holder():
        added = promptvet.add_cases(FILE, from_file="new.jsonl", split=True)

    assert len(added.held_out) == 6
    assert not any(case_id in Path("cases.jsonl").read_text() for case_id in added.held_out)
    assert list(map(len, split())) == [64, 36]
    assert kinds(refusal(drawn)) == ["sealing.changed"]


def test_a_runs_failures_on_sealed_cases_are_not_added_to_train(project):
    project.server.script = right_when(lambda request: "well" in request.prompt and request.number % 5)
    seal()
    vet()

    with holder():
        promptvet.add_cases(FILE, from_run="latest")

    assert list(map(len, split())) == [40, 40]


def test_copies_in_train_cannot_pick_the_cases_of_a_verdict(project):
    seal()
    project.write("train.jsonl", tickets(range(40)) + tickets([100, 101], id=lambda n: f"copy{n}"))

    assert arguments_of(refusal(project), "sealing.knocked_out")["count"] == 2
    seal()
    assert vet().winner.holdout.cases == 38


# The goal


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"metrics": {"correct": {"type": "contains", "value": "u"}}}, "metrics.correct"),
        ({"confirm": {"alpha": 0.4}}, "confirm.alpha"),
        ({"pass_threshold": 0.1}, "pass_threshold"),
        ({"objective": "pass_rate"}, "objective.mean"),
        ({"search": {"goal": "cost"}}, "price, search.goal"),
        ({"run": {"timeout_s": 1}}, "run.timeout_s"),
        ({"gate": {"keep_fixed": False}}, "gate.keep_fixed"),
        ({"agent": {"version": "2"}}, "agent.version"),
    ],
)
def test_a_changed_setting_bars_a_verdict_until_it_is_accepted(project, settings, named):
    seal()
    project.configure(**settings)

    assert arguments_of(refusal(project), "sealing.changed")["changes"] == named
    assert arguments_of(promptvet.validate(FILE).warnings, "sealing.changed")["changes"] == named
    assert ", ".join(seal().accepted) == named
    assert "sealing.changed" not in kinds(promptvet.validate(FILE).warnings)


@pytest.mark.parametrize("name", ["checks.py", "helper.py", "lib/deep.py", "rubric.md", "judge.py", "string.py"])
def test_a_changed_file_of_a_metric_bars_a_verdict(project, name):
    project.write("checks.py", CHECKS)
    project.write("helper.py", "import string\ndef same(a, b):\n    import lib.deep\n    return a == b\n")
    for other in ("lib/deep.py", "rubric.md", "judge.py"):
        project.write(other, "# One.\n")
    project.configure(
        metrics={
            "right": {"type": "python", "value": "checks.py:right"},
            "tone": {"type": "llm-rubric", "value": "file://rubric.md"},
        },
        models=project.settings["models"] | {"judge": {"command": ["python3", "judge.py"]}},
        judge="judge",
    )
    seal()
    for path in project.folder.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with Path(name).open("a") as file:
        file.write("# Two.\n")

    assert arguments_of(refusal(project), "sealing.changed")["changes"] == name
    Path("string.py").unlink(missing_ok=True)


LEAVES_A_MARK = "open('ran', 'w').close()\n"
FUNCTIONS = "import beside_checks\ndef right(*given): return True\ndef fresh(case): return {}\n"
RIGHT = {"type": "python", "value": "checks.py:right"}
WITH_TOOL = {"tools": [{"name": "look", "python": "checks.py:right"}]}


@pytest.fixture
def coded(project):
    """The project with functions to use. As in a new process, their helper is not imported yet."""
    project.write("checks.py", FUNCTIONS)
    project.write("beside_checks.py", "")
    project.write("agent.py", "def reply(request): return 'no'\n")
    project.write("new.jsonl", tickets(range(200, 210)))
    yield project
    sys.modules.pop("beside_checks", None)


@pytest.mark.parametrize(
    "settings",
    [
        {"metrics": {"right": RIGHT}},
        {"metrics": {"steps": {"type": "progress", "value": {"right": RIGHT}}}},
        {"agent": WITH_TOOL},
        {"agent": WITH_TOOL | {"python": "agent.py:reply"}},
        {"agent": {"python": "agent.py:reply", "state": "checks.py:fresh"}},
    ],
)
def test_edited_code_does_not_run_beside_the_key_until_it_is_accepted(coded, settings):
    coded.configure(**settings)
    seal()
    coded.write("checks.py", LEAVES_A_MARK + FUNCTIONS)

    with holder():
        for command in (vet, lambda: promptvet.optimize(FILE), lambda: promptvet.validate(FILE)):
            assert arguments_of(refusal(coded, command), "sealing.changed")["changes"] == "checks.py"
        coded.run("cases", "add", FILE, "--from", "new.jsonl", "--split")
        coded.eval()
    assert not Path("ran").exists()
    assert (seal().accepted, Path("ran").exists()) == (["checks.py"], True)


@pytest.mark.parametrize("way", ["helper", "new metric", "train row", "bad setting", "no seal", "other seal"])
def test_no_other_edit_gets_code_imported_beside_the_key(coded, way):
    coded.configure(metrics={"right": RIGHT})
    seal()
    new = {"new": {"type": "python", "value": "new.py:right"}}
    coded.write("new.py", LEAVES_A_MARK + FUNCTIONS)
    if way == "helper":
        del sys.modules["beside_checks"]
        custom._import.cache_clear()
        coded.write("beside_checks.py", LEAVES_A_MARK)
    elif way == "train row":
        coded.write("train.jsonl", tickets(range(40), metrics=lambda number: new))
    else:
        coded.configure(metrics={"right": RIGHT} | new, misspelt=1 if way == "bad setting" else None)
    if way == "no seal":
        Path("experiment.sealed").unlink()

    with holder("another key" if way == "other seal" else KEY):
        for command in (["vet", FILE, "--prompt", "better.md"], ["eval", FILE], ["validate", FILE]):
            assert coded.run(*command).code == 2
        assert coded.run("cases", "add", FILE, "--from", "new.jsonl", "--split").code == 2
    assert not Path("ran").exists()


def test_the_author_runs_an_edited_metric_without_the_key(coded):
    coded.configure(metrics={"right": RIGHT})
    seal()
    coded.write("checks.py", LEAVES_A_MARK + FUNCTIONS)
    assert (coded.eval().code, Path("ran").exists()) == (0, True)


def test_the_model_under_test_is_part_of_the_goal_if_it_judges(project):
    project.configure(metrics={"tone": {"type": "llm-rubric", "value": "Is polite."}})
    seal()
    project.configure(models={"main": project.model("lenient")})

    assert arguments_of(refusal(project), "sealing.changed")["changes"] == "models.main"


def test_the_author_may_change_the_prompt_the_model_and_the_search(project):
    seal()
    project.write("prompt.md", "Route it.")
    project.configure(models={"main": project.model("other")}, params={"temperature": 0}, name="mine", lang="zh")
    project.configure(search={"seed": 3}, budget={"calls": 900}, run={"concurrency": 2})

    assert vet().verdict == "confirmed"


def test_saved_scores_are_no_baseline(project):
    project.eval("--split", "all", "--save-baseline", "scores.json")
    seal()

    assert kinds(refusal(project, lambda: vet(baseline="scores.json"))) == ["sealing.no_saved_scores"]


def test_a_sealed_file_that_is_gone_or_swapped_gives_no_verdict(drawn):
    seal()
    older = Path("experiment.sealed").read_bytes()
    drawn.configure(confirm={"alpha": 0.01})
    seal()
    drawn.configure(confirm=None)
    Path("experiment.sealed").write_bytes(older)
    assert kinds(refusal(drawn)) == ["sealing.outdated"]

    Path("experiment.sealed").unlink()
    assert kinds(refusal(drawn)) == ["sealing.missing"]
    drawn.forget()
    assert kinds(refusal(drawn)) == ["sealing.missing"]
    with holder("the author's own key"):
        promptvet.seal(FILE)
    assert kinds(refusal(drawn)) == ["sealing.wrong_key"]


# The evidence


def next_alpha():
    with holder():
        return promptvet.validate(FILE).alpha


def test_reverting_the_lock_and_the_journal_restores_no_alpha(project):
    seal()
    lock = Path("experiment.lock").read_text()
    vet()
    project.forget()
    project.write("experiment.lock", lock)

    assert next_alpha() == 0.025


def test_the_lock_carries_the_evidence_to_another_holder(project):
    seal()
    vet()
    shutil.rmtree(holders_folder())
    shutil.rmtree(".promptvet")
    edit_lock(looks=[], looked_at={})

    assert next_alpha() == 0.025


def test_deleting_the_lock_and_the_journal_erases_no_veto(project):
    project.configure(
        metrics={"correct": {"type": "contains"}, "safe": {"type": "not-contains", "value": "oops", "veto": True}}
    )
    seal()
    clean = project.server.script
    project.server.script = lambda request: (
        clean(request) + " oops" * ("well" in request.prompt and request.number == 100)
    )
    assert vet().verdict == "vetoed"
    project.forget()
    project.server.script = clean

    assert vet().verdict == "vetoed"


def test_a_forged_lock_moves_no_case_and_anchors_nothing(project):
    seal()
    lost = tickets(range(100, 130))
    edit_lock(
        shown={wording_hash(row["input"]): {"id": row["id"], "prompt": "", "marks": []} for row in lost},
        anchors=[{"run": "r", "updated": 9e9, "scoring": "", "losses": {"v": 0}, "has_shipped": True, "scores": {}}],
        **{side: {row["id"]: "" for row in lost} for side in ("train", "added", "used_drafts")},
    )

    result = vet(no_worse=True)

    assert (result.winner.holdout.cases, result.anchor.run) == (40, result.run)
    assert all(kind_of(reason) != "verdict.left_out" for reason in result.reasons)


def test_a_failed_calibration_cannot_be_forged_into_a_pass(project):
    project.configure(metrics={"tone": {"type": "llm-rubric", "value": "Is polite."}})
    project.write("labels.jsonl", [{"input": f"Hi {n}", "output": f"Go {n}", "label": n % 2} for n in range(30)])
    project.server.script = lambda request: form(verdict="pass")
    seal()
    with holder():
        assert not promptvet.calibrate(FILE, labels="labels.jsonl", probe=0).passed
    calibrations = json.loads(Path("experiment.lock").read_text())["calibrations"]
    edit_lock(calibrations={key: record | {"passed": True} for key, record in calibrations.items()})

    assert kinds(refusal(project)) == ["list.named"]


@pytest.mark.slow
def test_the_sealed_file_is_in_no_copy_and_is_no_code(project, git_identity):
    agent = "import os\ndef answer(text):\n    assert not os.path.exists('experiment.sealed')\n    return {}\n"
    project.write("agent.py", agent.format("'unsure'"))
    project.configure(agent={"python": "agent.py:answer", "args": ["{{input}}"], "worktree": True}, prompt=None)
    git("init")
    git("add", ".")
    git("commit", "-m", "Start")
    seal()
    project.write("agent.py", agent.format(f"{LABELS}[int(text.split()[2]) % 3]"))

    with holder():
        result = promptvet.vet(FILE, against="HEAD")

    assert result.verdict == "confirmed"
    assert result.code_diff.count("diff --git") == 1


@pytest.mark.slow
def test_the_evidence_branch_is_enough_for_a_fresh_ci_job(project, git_identity, tmp_path_factory, monkeypatch):
    remote = tmp_path_factory.mktemp("remote")
    git("init", "--bare", remote)
    git("init")
    git("remote", "add", "origin", remote)
    seal()
    monkeypatch.setenv("CI", "true")
    vet()
    project.forget()
    shutil.rmtree(holders_folder())

    assert next_alpha() == 0.025
    Path("experiment.sealed").unlink()
    assert kinds(refusal(project)) == ["sealing.missing"]
