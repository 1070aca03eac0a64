"""Changes to code and to a folder's files, in the report, the terminal and MLflow's artifacts."""

from io import StringIO
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from promptvet.cli.run_views import verdict
from promptvet.cli.terminal import Terminal
from promptvet.outputs.report.code_change import file_diffs
from promptvet.outputs.report.page import render_html, render_markdown
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.launcher import prompt_name
from promptvet.runs.tracking.layout import artifact_names, parent_run
from reports import HOSTILE, STORIES, play, text_of

CODE_DIFF = f"""\
diff --git a/app/路由 a.py b/app/路由 a.py
index 1111111..2222222 100644
--- a/app/路由 a.py
+++ b/app/路由 a.py
@@ -1,3 +1,4 @@
 ```
--- a comment in SQL
+{HOSTILE}
+++ more
 pass
diff --git a/logo.png b/logo.png
Binary files a/logo.png and b/logo.png differ
"""
SKILL = {"skill/SKILL.md": "Route it.\n"} | {f"skill/references/{n}.md": f"Note {n}.\n" for n in range(29)}


@pytest.fixture
def shown(project):
    """Returns each output of a confirmed `vet`, given other prompts and a diff of code."""
    result = play(project, "vet", STORIES["vet", "confirmed"])

    def outputs(before, after, code_diff=None):
        with open_journal() as journal:
            run, trials = journal.run(result.run), journal.trials(result.run)
        sides = {"baseline": before, "winner": after}
        changes = {name: getattr(result, name).model_copy(update={"prompts": sides[name]}) for name in sides}
        run.result = result.model_copy(update=changes | {"code_diff": code_diff})
        console = Console(file=StringIO(), markup=False, width=500)
        console.print(*verdict(run.result, Terminal("en")), sep="\n")
        page = render_html(run, trials, run, "en", reveal=False)
        return {
            "html": page.partition('<section id="changes">')[2].partition("</section>")[0],
            "markdown": render_markdown(run, trials, run, "en", reveal=False),
            "terminal": console.file.getvalue(),
            "mlflow": parent_run(run, []).files["diff.txt"],
        }

    return outputs


def test_a_diff_is_split_into_files_with_their_counts():
    assert [(file.name, file.counts) for file in file_diffs(CODE_DIFF)] == [
        ("app/路由 a.py", "+2 −1"),
        ("logo.png", "+0 −0"),
    ]


def test_a_workspaces_diff_that_was_cut_short_keeps_its_files_apart():
    diff = "--- /dev/null\n+++ b/a.py\n@@ -0,0 +1,90 @@\n+a\n(the rest is left out)\n"
    diff += "--- a/b.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-b\n"
    assert [(file.name, file.counts) for file in file_diffs(diff)] == [("a.py", "+1 −0"), ("b.py", "+0 −1")]


@pytest.mark.parametrize("prompts", [{}, {"main": "Route it."}])
def test_a_change_to_code_alone_is_shown_everywhere_as_text(shown, prompts):
    outputs = shown(prompts, prompts, CODE_DIFF)
    assert HOSTILE in text_of(outputs["html"]) and "<script" not in outputs["html"]
    assert "is the same" not in outputs["html"]
    (block,) = [token for token in MarkdownIt().parse(outputs["markdown"]) if token.type == "fence"]
    assert HOSTILE in block.content and "logo.png" in block.content
    assert HOSTILE in outputs["terminal"] and "app/路由 a.py  +2 −1" in outputs["terminal"]
    assert outputs["mlflow"] == CODE_DIFF


def test_a_large_diff_is_cut_for_a_pull_request_and_for_the_terminal(shown):
    lines = "".join(f"+{'x' * 300}\n" for _ in range(5))
    diff = "".join(f"diff --git a/{n}.py b/{n}.py\n@@ -0,0 +1,5 @@\n{lines}" for n in range(200))
    outputs = shown({}, {}, diff)
    assert len(outputs["markdown"]) < 30_000 and outputs["terminal"].count("\n") < 120
    assert "199.py" in outputs["html"]


def test_only_the_changed_files_of_a_skill_are_shown(shown):
    outputs = shown(SKILL, SKILL | {"skill/references/7.md": "Note 7, mended.\n"})
    outputs["html"] = outputs["html"].partition("The whole new prompt")[0]
    for text in outputs.values():
        assert "skill/references/7.md" in text and "mended" in text and "references/8.md" not in text


@pytest.mark.parametrize("before", [dict.fromkeys(SKILL, ""), {}])
def test_files_that_only_one_side_has_are_named(shown, before):
    for outputs, side in ((shown(before, SKILL), "new"), (shown(SKILL, before), "old")):
        for name in ("html", "markdown", "terminal"):
            assert "skill/SKILL.md" in outputs[name] and f"only in the {side} version, 9 characters" in outputs[name]


def test_every_part_has_a_valid_artifact_and_a_registry_name_of_its_own():
    files = {"main": "../prompts/a.md", "other": "b/A.md", "system": "app/agent.py", "tool": "app/agent.py"}
    parts = [*files, "nameless", "skill/a b#.md", "skill/a b%.md", "skill/税率.md", "skill/汇率.md", "skill/x/SKILL.md"]
    names = artifact_names(dict.fromkeys(parts, "Text."), files)
    assert [names[part] for part in ("main", "system", "skill/x/SKILL.md")] == [
        "a.md",
        "system.txt",
        "skill/x/SKILL.md",
    ]
    assert len({name.casefold() for name in names.values()}) == len(parts)
    assert not any(".." in Path(name).parts or set(name) & set("#%:") for name in names.values())
    for uri in ("sqlite:///a", "databricks"):
        assert len({prompt_name(uri, "bot", part) for part in parts}) == len(parts)
