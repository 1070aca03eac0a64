import json
import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.config.settings import AgentSettings
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import Checkout
from promptvet.evaluation.agents.python import CORES, PythonTransport
from promptvet_metrics import Case
from support import PATIENCE_SECONDS, tickets


def agent(project, code, **options):
    project.write("bot/agent.py", code)
    project.configure(agent={"python": "bot/agent.py:respond", **options}, run={"concurrency": 2})
    for name, numbers in (("train.jsonl", range(4)), ("holdout.jsonl", range(100, 140))):
        project.write(name, tickets(numbers, tier=lambda n: "vip", expected_route=lambda n: "shop"))


def test_an_async_agent_imports_its_siblings_and_may_print(project):
    project.write("bot/routes.py", "ROUTE = 'shop'\nprint('loading')")
    agent(
        project,
        "import os, routes\nasync def respond(request):\n    print('noise'); os.system('echo more')\n"
        "    return {'output': 'ok', 'data': {'route': routes.ROUTE}, 'usage': {'input_tokens': 3}}",
    )
    route = {"type": "equals", "of": "data.route", "value": "{{expected_route}}"}
    project.configure(prompt=None, model=None, metrics={"route": route})
    result = project.eval().json
    assert (result["summary"]["score"], result["spent"]["input_tokens"]) == (1, 12)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("raise KeyError('sku')", "KeyError at agent.py:3: 'sku'"),
        ("os._exit(7)", "exited with code 7"),
        ("raise SystemExit('no key')", "no key"),
    ],
)
@pytest.mark.slow
def test_a_crash_says_where(project, body, error):
    agent(project, f"import os\ndef respond(request):\n    {body}")
    project.write("train.jsonl", tickets([1]))
    assert error in project.eval().json["cases"][0]["error"]


@pytest.mark.parametrize(
    ("code", "message"), [("import nothing", "ModuleNotFoundError"), ("", 'no function "respond"')]
)
def test_an_agent_that_cannot_start_is_a_mistake(project, code, message):
    agent(project, code)
    project.refuses("agent.python", message, command="validate")


@pytest.mark.slow
def test_one_of_several_parts_is_optimised_through_the_agent(project):
    project.write(
        "agent.py",
        "def respond(request):\n    number = int(request['messages'][-1]['content'].split()[2])\n"
        "    return ['billing', 'shipping', 'returns'][number % 3 * ('MAGIC' in request['prompts']['router'])]",
    )
    project.write("writer.md", "Write.")
    project.write("better.md", "MAGIC")
    project.configure(
        agent={"python": "agent.py:respond"},
        prompt={"router": "prompt.md", "writer": "writer.md"},
        search={"examples": 0, "prompts": [{"router": "better.md"}]},
        run={"concurrency": 2},
    )
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]) == ("confirmed", {"router": "MAGIC", "writer": "Write."})


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return folder


def opened(folder, reference, checkout=None, **settings):
    return closing(PythonTransport(AgentSettings(python=reference, **settings), folder, PATIENCE_SECONDS, checkout))


def ask(transport, text="hi", fields=None, **request):
    transport.prepare()
    return transport.send(
        {"messages": [{"role": "user", "content": text}], **request}, Case("c", text, "", fields or {})
    )


def answer(folder, reference, checkout=None, **settings):
    with opened(folder, reference, checkout, **settings) as transport:
        return ask(transport)


# --- Arguments ---


def test_arguments_are_the_latest_text_the_conversation_and_the_fields(tmp_path):
    write(tmp_path, {"bot.py": "def f(**given): return given"})
    messages = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    args = {"text": "{{input}}", "all": "{{messages}}", "deep": [{"n": "{{order.items}}"}, "{{order.items}} items"]}
    with opened(tmp_path, "bot.py:f", args=args) as transport:
        reply = transport.send({"messages": messages}, Case("c", messages, fields={"order": {"items": 2}}))
    assert reply["data"] == json.loads(reply["output"]) == {"text": "c", "all": messages, "deep": [{"n": 2}, "2 items"]}


def test_any_text_reaches_the_agent_and_comes_back_unchanged(tmp_path):
    write(tmp_path, {"bot.py": "class bot:\n    echo = staticmethod(lambda text: text)"})
    with opened(tmp_path, "bot.py:bot.echo", args=["{{input}}"]) as transport:

        @given(st.text() | st.just("{{secret}}"))
        def check(text):
            assert ask(transport, text, {"secret": "no"})["output"] == text

        check()


@pytest.mark.parametrize(
    ("value", "output", "data"),
    [
        ("[1, '二']", '[1, "二"]', None),
        ("2.5", "2.5", None),
        ("dataclasses.make_dataclass('Row', ['output'])(1)", '{"output": 1}', {"output": 1}),
        ("{'output': 'a', 'data': {'b': 1}}", "a", {"b": 1}),
    ],
)
def test_with_arguments_any_value_is_the_answer(tmp_path, value, output, data):
    write(tmp_path, {"bot.py": f"import dataclasses\ndef f(): return {value}"})
    reply = answer(tmp_path, "bot.py:f", args=[])
    assert (reply["output"], reply.get("data")) == (output, data)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"python": "bot.py:f."}, "names no function"),
        ({"python": "bot.py"}, "names no function"),
        ({"python": "gone.py:a.b"}, "does not exist"),
        ({"python": "bot.py:f", "interpreter": ".venv/bin/python"}, "no program that can be run"),
    ],
)
def test_a_bad_reference_or_interpreter_is_refused_before_any_process(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        PythonTransport(AgentSettings(**settings), write(tmp_path, {"bot.py": ""}), 1)


# --- Imports ---

SAYS_ITS_NAME = "\nimport builtins\nbuiltins.loads = getattr(builtins, 'loads', 0) + 1\nf = lambda _: [__name__, loads]"


@pytest.mark.parametrize(
    ("file", "code", "others", "name"),
    [
        ("bot/agent.py", "import tools", {"bot/tools.py": "import agent"}, "agent"),
        ("bot/agent.py", "from bot import tools", {"bot/bot/tools.py": "", "bot/tools/x.sh": ""}, "agent"),
        ("bot/agent.py", "import shared.tools", {"shared/tools.py": ""}, "agent"),
        (
            "app/agent.py",
            "from . import tools",
            {"app/__init__.py": "from . import agent", "app/tools.py": ""},
            "app.agent",
        ),
        ("app/agent.py", "import tools", {"app/__init__.py": "", "app/tools.py": ""}, "app.agent"),
        ("app/agent.py", "from app import tools", {"app/tools.py": "import app.agent"}, "app.agent"),
        ("app/agent.py", "\ufefffrom . import tools\r\n", {"app/tools.py": ""}, "app.agent"),
        ("app/__init__.py", "from . import tools", {"app/tools.py": ""}, "app"),
        ("app/bots/agent.py", "from ..tools import *", {"app/tools.py": ""}, "app.bots.agent"),
        ("src/app/agent.py", "import app.tools", {"src/__init__.py": "", "src/app/tools.py": ""}, "app.agent"),
        (
            "src/app/agent.py",
            "import src.app.tools",
            {"src/app/__init__.py": "", "src/app/tools.py": ""},
            "src.app.agent",
        ),
        ("src/acme/bot/agent.py", "", {"src/acme/bot/__init__.py": ""}, "acme.bot.agent"),
        ("app/agent.py", "from yaml import load", {"app/__init__.py": "", "app/yaml.py": ""}, "app.agent"),
        ("yaml/agent.py", "from yaml import load", {"yaml/__init__.py": ""}, "agent"),
    ],
)
def test_a_file_is_imported_once_under_its_real_name(tmp_path, file, code, others, name):
    write(tmp_path, {file: code + SAYS_ITS_NAME, **others})
    assert answer(tmp_path, f"{file}:f") == [name, 1]


def new_venv(folder):
    """Returns the site-packages of a new, empty virtualenv."""
    venv.create(folder, symlinks=True)
    return next(folder.glob("lib/*/site-packages"))


def test_the_agents_own_interpreter_has_its_own_packages_and_none_of_promptvets(tmp_path):
    write(new_venv(tmp_path / ".venv"), {"own.py": ""})
    code = """import importlib.util, shutil
def f(request):
    names = ["own", "promptvet", "promptvet_metrics", "pydantic", "worker"]
    return [shutil.which("python"), *filter(importlib.util.find_spec, names)]"""
    reply = answer(write(tmp_path, {"bot.py": code}), "bot.py:f", interpreter=".venv/bin/python")
    assert reply == [str(tmp_path / ".venv/bin/python"), "own"]


# --- The pool ---


def test_a_light_load_reuses_one_worker_from_any_thread(tmp_path):
    write(tmp_path, {"bot.py": "import os\nf = lambda _: os.getpid()"})
    with opened(tmp_path, "bot.py:f") as transport:
        pids = {ask(transport)}
        for _ in range(4):
            with ThreadPoolExecutor(1) as thread:
                pids.add(thread.submit(ask, transport).result())
    assert len(pids) == 1


@pytest.mark.slow
def test_slow_calls_all_run_at_once_and_a_conversation_stays_in_its_process(tmp_path):
    threads = min(CORES, 4) + 3
    code = f"""import os, pathlib, time
here = pathlib.Path(__file__).parent
mark = here / f"starting-{{os.getpid()}}"
mark.touch()
time.sleep(0.1)
together = len(list(here.glob("starting-*")))
mark.unlink()
def f(request):
    (here / f"busy-{{os.getpid()}}").touch()
    while len(list(here.glob("busy-*"))) < {threads}:
        time.sleep(0.01)
    return os.getpid(), together"""
    with opened(write(tmp_path, {"bot.py": code}), "bot.py:f") as transport, ThreadPoolExecutor(threads) as pool:
        talks = list(pool.map(lambda n: [ask(transport, session=str(n)) for _ in range(5)], range(threads)))
    assert [len({pid for pid, _ in talk}) for talk in talks] == [1] * threads
    assert max(together for talk in talks for _, together in talk) <= CORES


def test_every_waiting_thread_learns_that_the_import_failed(tmp_path):
    with opened(write(tmp_path, {"bot.py": "1 / 0"}), "bot.py:f") as transport, ThreadPoolExecutor(5) as pool:
        errors = [job.exception() for job in [pool.submit(transport.prepare) for _ in range(5)]]
    assert [(type(error), "ZeroDivisionError" in str(error)) for error in errors] == [(CaseError, True)] * 5


# --- A copy of the repository ---

# What setuptools and hatch write for an editable install that is no plain folder on the path.
FINDER = """
import importlib.machinery, importlib.util, os, sys
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "app" and os.path.exists(HOME + "/__init__.py"):
            return importlib.util.spec_from_file_location(name, HOME + "/__init__.py")
        if name == "app":
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [HOME]
            return spec
        if name.rpartition(".")[0] == "app":
            return importlib.machinery.PathFinder.find_spec(name, [HOME])
sys.meta_path.append(Finder)
"""
REPORTS = """
import importlib, json, app.prompt
def has(name):
    try:
        return bool(importlib.import_module(name))
    except ModuleNotFoundError:
        return False
def f(request):
    return [app.prompt.TEXT, *filter(has, ["app.only_user", "app.only_copy", "library"])]
"""


def copied(tmp_path, files):
    """Returns a checkout of a repository with these files, and the site-packages of its ignored virtualenv."""
    root = write(tmp_path / "repo", files)
    copy = Path(shutil.copytree(root, tmp_path / "copy"))
    site = new_venv(root / ".venv")
    (copy / ".venv").symlink_to(root / ".venv")
    return Checkout(root, copy), site


def printed(checkout, code):
    python = checkout.copy / ".venv/bin/python"
    return subprocess.check_output(
        [python, "-c", code], env=checkout.environment(), cwd=checkout.copy.parent, text=True
    )


@pytest.mark.parametrize("package", ["app", "src/app"])
@pytest.mark.parametrize(
    "install", ["pth", "PYTHONPATH", "finder", "namespace pth", "namespace finder", "link", "wheel"]
)
def test_any_python_imports_the_copy_however_the_project_is_installed(tmp_path, monkeypatch, install, package):
    files = {f"{package}/prompt.py": "TEXT = 'user'", f"{package}/agent.py": REPORTS}
    checkout, site = copied(tmp_path, files if "namespace" in install else files | {f"{package}/__init__.py": ""})
    home = write(checkout.root / package, {"only_user.py": ""})
    write(checkout.copy / package, {"prompt.py": "TEXT = 'copy'", "only_copy.py": ""})
    write(site, {"library.py": ""})
    if "pth" in install:
        write(site, {"app.pth": f"{home.parent}\n"})
    elif "finder" in install:
        write(site, {"app.pth": "import app_finder\n", "app_finder.py": f"HOME = {str(home)!r}{FINDER}"})
    elif install == "link":
        (site / "app").symlink_to(home)
    elif install == "wheel":
        shutil.copytree(home, site / "app")
    else:
        monkeypatch.setenv("PYTHONPATH", str(home.parent))
    expected = ["copy", "app.only_copy", "library"]
    assert printed(checkout, "import app.agent; print(*app.agent.f(0))").split() == expected
    assert answer(checkout.root, f"{package}/agent.py:f", checkout, interpreter=".venv/bin/python") == expected
    assert not list(home.rglob("*.pyc"))


def test_a_library_is_not_hidden_by_a_folder_of_its_name_and_another_sitecustomize_runs(tmp_path, monkeypatch):
    checkout, site = copied(tmp_path, {"agents/__init__.py": "WHO = 'ours'", "hooks/sitecustomize.py": "print('hook')"})
    write(site, {"agents/__init__.py": "WHO = 'library'", "agents/run.py": "", "agents/tool.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(checkout.root / "hooks"))
    assert printed(checkout, "import agents; print(agents.WHO)").split() == ["hook", "library"]


def test_an_edit_of_the_same_size_and_time_is_not_hidden_by_bytecode(tmp_path):
    checkout, site = copied(tmp_path, {"prompt.py": ""})
    write(site, {"app.pth": f"{checkout.root}\n"})
    for text in ("old", "new"):
        os.utime(write(checkout.copy, {"prompt.py": f"print({text!r})"}) / "prompt.py", (1e9, 1e9))
        assert printed(checkout, "import prompt").strip() == text


@pytest.mark.parametrize(("here", "there"), [("repo/evals", "copy/evals"), (".", "copy")])
def test_the_agent_works_in_the_copys_counterpart_of_the_current_folder(tmp_path, monkeypatch, here, there):
    checkout, _ = copied(tmp_path, {"bot.py": "import os\nf = lambda _: os.getcwd()"})
    (checkout.root / "evals").mkdir()
    monkeypatch.chdir(tmp_path / here)
    assert answer(checkout.root, "bot.py:f", checkout, interpreter=sys.executable) == str(tmp_path / there)
