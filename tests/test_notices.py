"""The catalogues, the notices that the source builds from them, and what a notice keeps when it travels."""

import ast
import copy
import pickle
import shutil
from contextlib import closing
from string import Formatter

import numpy as np
import pytest
import yaml

from promptvet.models.prices import Receipt
from promptvet.notices import WEIGHTS, Notice, Warnings, from_data, say, to_data, weight_of
from promptvet.runs.journal.store import Journal
from promptvet.verdict.decision import Decision
from promptvet_metrics import Transcript
from promptvet_metrics.reasons import Reason, read_section, recognised
from support import ROOT


def flattened(messages, prefix):
    """A page's section also holds mappings and lists of messages."""
    for key, message in messages.items() if isinstance(messages, dict) else enumerate(messages):
        if isinstance(message, dict | list):
            yield from flattened(message, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}", message


def arguments_by_kind(catalogues, language):
    """The names of the arguments that each message shows."""
    arguments = {}
    for path in (path for catalogue in catalogues for path in (catalogue / language).glob("*.yaml")):
        for kind, message in flattened(yaml.safe_load(path.read_text("utf-8")), path.stem):
            arguments[kind] = {name for _, name, _, _ in Formatter().parse(message) if name}
    return arguments


@pytest.fixture(scope="module")
def needed():
    return {builder.__name__: arguments_by_kind(builder.catalogues, "en") for builder in (Notice, Reason)}


@pytest.mark.parametrize("catalogue", Notice.catalogues, ids=lambda path: path.parent.name)
def test_both_languages_have_the_same_kinds_with_the_same_arguments(catalogue):
    english = arguments_by_kind([catalogue], "en")
    assert english
    assert arguments_by_kind([catalogue], "zh") == english


def test_no_section_hides_one_of_the_other_catalogue():
    own, of_metrics = ({path.name for path in (catalogue / "en").iterdir()} for catalogue in Notice.catalogues)
    assert not own & of_metrics


def test_every_kind_that_has_a_weight_exists(needed):
    assert set(WEIGHTS) <= set(needed["Notice"])


def literal_kinds(node):
    if isinstance(node, ast.IfExp):
        return literal_kinds(node.body) + literal_kinds(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) else []


def mistakes_in(code, needed):
    """Yields the line and kind of each notice that no catalogue has, or that lacks an argument."""
    for call in ast.walk(ast.parse(code)):
        if not isinstance(call, ast.Call) or getattr(call.func, "id", None) not in needed or not call.args:
            continue
        catalogue = needed[call.func.id]
        given = {keyword.arg for keyword in call.keywords}
        has_unpacking = None in given
        for kind in literal_kinds(call.args[0]):
            if kind not in catalogue or not (has_unpacking or catalogue[kind] <= given):
                yield call.lineno, kind


def test_every_notice_in_the_source_exists_and_has_its_arguments(needed):
    paths = [path for package in ("optimizer", "metrics") for path in (ROOT / package).rglob("*.py")]
    assert paths
    assert [(path, *mistake) for path in paths for mistake in mistakes_in(path.read_text("utf-8"), needed)] == []


@pytest.mark.parametrize(
    "code",
    [
        'Notice("verdict.betterr", cases=1, low=0)',
        'Notice("verdict.better", cases=1)',
        'Notice("vet.same" if same else "vet.other")',
        'Reason("vet.same")',
    ],
)
def test_a_wrong_notice_in_the_source_would_be_found(needed, code):
    assert len(list(mistakes_in(code, needed))) == 1


ERRORS = (
    "InputError",
    "ExportRefused",
    "EvaluationError",
    "CaseError",
    "Problems",
    "problems.append",
    "problems.extend",
)


def is_plain_text(node):
    """A literal, an f-string or a join, also as a branch or an item. Each loses what a notice in it could translate."""
    match node:
        case ast.JoinedStr() | ast.Constant(value=str()) | ast.Call(func=ast.Attribute(attr="join" | "format")):
            return True
        case ast.IfExp(body=first, orelse=second) | ast.BinOp(left=first, right=second):
            return is_plain_text(first) or is_plain_text(second)
        case ast.Starred(value=item) | ast.GeneratorExp(elt=item) | ast.ListComp(elt=item):
            return is_plain_text(item)
    return isinstance(node, ast.List) and any(map(is_plain_text, node.elts))


def plain_errors_in(code):
    """Yields the line of each plain text that is raised, added to `problems`, or yielded as a problem."""
    for function in ast.walk(ast.parse(code)):
        if not isinstance(function, ast.FunctionDef):
            continue
        nodes = list(ast.walk(function))
        texts = {ast.unparse(n.targets[0]) for n in nodes if isinstance(n, ast.Assign) and is_plain_text(n.value)}
        problems = [arg for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) in ERRORS for arg in n.args]
        problems += [n.value for n in nodes if isinstance(n, ast.AugAssign) and ast.unparse(n.target) == "problems"]
        if function.name.endswith(("problem", "problems")):
            problems += [n.value for n in nodes if isinstance(n, ast.Yield | ast.Return) and n.value]
        yield from (each.lineno for each in problems if is_plain_text(each) or ast.unparse(each) in texts)


def sources():
    package = ROOT / "optimizer" / "promptvet"
    return {path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")}


def test_no_error_in_the_source_is_plain_text():
    assert sources()
    assert [(name, line) for name, code in sources().items() for line in plain_errors_in(code)] == []


@pytest.mark.parametrize(
    "statement",
    [
        'raise InputError("No.")',
        'raise ExportRefused(f"{place}: {notice}")',
        'raise InputError(*(" ".join(each) for each in notices))',
        'why = "No."; raise EvaluationError(why)',
        'problems.append(notice if short else notice + "No.")',
        'problems += [f"{each}." for each in notices]',
        'yield "No."',
    ],
)
def test_an_error_in_plain_text_would_be_found(statement):
    assert list(plain_errors_in(f"def case_problems(): {statement}")) == [1]


def test_the_catalogue_names_every_list_of_choices(needed):
    calls = [node for code in sources().values() for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    names = {name for call in calls if ast.unparse(call.func) == "suggest" for name in literal_kinds(call.args[-1])}
    assert names
    assert {f"choices.{name}" for name in names} <= set(needed["Notice"])


@pytest.mark.parametrize("key", read_section(Reason.catalogues, "library", "en"))
def test_a_librarys_message_is_recognised_as_its_own_entry_and_keeps_its_english(needed, key):
    english = Reason(f"library.{key}", **dict.fromkeys(needed["Reason"][f"library.{key}"], "x")).english
    found = recognised(english)
    assert (found.kind, found) == (f"library.{key}", english)
    assert type(recognised(f"\n{english}")) is str


def nested():
    look = Notice("vet.look", number=np.int64(2), cases=40, alpha=np.float64(0.025))
    return Notice("vet.outlook", notes=[look, "the user's {own} words"])


def through_a_record(notice):
    return Decision(verdict="unchanged", without_vetoes="unchanged", breaches=[], reasons=[notice]).reasons[0]


def through_an_exception(notice):
    return str(pickle.loads(pickle.dumps(ValueError(notice))))


def through_the_journal(notice, meanwhile=lambda: None):
    with closing(Journal(ROOT, file=":memory:")) as journal:
        journal.save_reply("key", Receipt("run", "agent", None, Transcript(""), 0, error=notice))
        meanwhile()
        return journal.failures("run")["key"].error


@pytest.mark.parametrize(
    "travel", [copy.copy, copy.deepcopy, through_a_record, through_an_exception, through_the_journal]
)
def test_a_notice_keeps_its_kind_its_arguments_and_its_chinese(travel):
    notice = nested()
    arrived = travel(notice)
    assert (to_data(arrived), arrived.weight) == (to_data(notice), "outlook")
    assert say(arrived, "zh") == say(notice, "zh") != notice


def test_the_json_has_a_notice_as_its_english():
    decision = Decision(verdict="unchanged", without_vetoes="unchanged", breaches=[], reasons=[nested()])
    (text,) = decision.model_dump()["reasons"]
    assert (type(text), text) == (str, nested())


@pytest.fixture
def reword(tmp_path, monkeypatch):
    """Replaces the catalogue's warnings in one language, as a later release might."""

    def reword(language, **messages):
        shutil.copytree(Notice.catalogues[0], tmp_path / "catalogue")
        (tmp_path / "catalogue" / language / "warning.yaml").write_text(yaml.safe_dump(messages))
        monkeypatch.setattr(Notice, "catalogues", (tmp_path / "catalogue", *Reason.catalogues))

    return reword


def test_a_stored_notice_keeps_its_english_and_its_weight_after_a_rewording(reword):
    outlook = Notice("warning.too_few", cases=3)
    stored = through_the_journal(outlook, meanwhile=lambda: reword("en", too_few="Only {cases} cases."))
    reworded = Notice("warning.too_few", cases=3)
    assert say(stored, "en") == outlook != reworded
    assert say(stored, "zh") == say(reworded, "zh")
    assert weight_of(stored) == weight_of(reworded) == "outlook"


@pytest.mark.parametrize("messages", [{"other": "别的"}, {"self_judging": "{model}"}], ids=["gone", "new argument"])
def test_a_stored_notice_that_the_catalogue_can_no_longer_word_stays_english(reword, messages):
    doubt = Notice("warning.self_judging", alias="main")
    stored = to_data(doubt)
    reword("zh", **messages)
    assert say(from_data(stored), "zh") == doubt


def test_the_words_of_a_notice_do_not_carry_its_weight():
    assert weight_of(Notice("warning.too_few", cases=3).english) == "caveat"


def test_each_command_keeps_its_own_warnings_once_and_in_order():
    first, second = Warnings(), Warnings()
    for cases in (2, 1, 2):
        first.add(Notice("warning.too_few", cases=cases))
    assert ([warning.arguments["cases"] for warning in first.so_far()], second.so_far()) == ([2, 1], [])
