"""Runs commands, writes down what they did, and compares that with a golden file."""

import difflib
import hashlib
import json
import os
import re
from pathlib import Path

import pytest

import promptvet

RECORDED = Path(__file__).parent / "recorded"
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")
VOLATILE = re.compile(
    r'"(seconds|latency_ms|started|updated|date|saved_on|bytes_before|bytes_after)": ?("[^"]*"|[\d.]+)'
)
# Objects with a key for each case.
TABLES = ("lock.train", "lock.holdout", "lock.looked_at", "lock.shown")
MIN_SHARED_CHARS = 80
MAX_INLINE_CHARS = 320
MAX_TEXT_CHARS = 600
MAX_SPELLED_ITEMS = 4


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def short_hash(value):
    return "#" + hashlib.sha256(dumps(value).encode()).hexdigest()[:12]


def assert_recorded(name, lines, note="", folder=RECORDED):
    path, text = folder / f"{name}.txt", "\n".join(lines) + "\n"
    if os.environ.get("RECORD_GOLDEN"):
        path.write_bytes(text.encode())
    recorded = path.read_text("utf-8")
    if text != recorded:
        pytest.fail(f"{describe_difference(recorded, text, path)}\n{note}", pytrace=False)


def describe_difference(recorded, actual, path):
    """A unified diff, in which each hunk is headed by its step."""
    before, lines = recorded.splitlines(), []
    for line in difflib.unified_diff(before, actual.splitlines(), str(path), "now", n=0, lineterm=""):
        if hunk := re.match(r"@@ -(\d+)", line):
            steps = [earlier for earlier in before[: int(hunk[1])] if earlier.startswith("== ")]
            line = " ".join([line, *steps[-1:]])
        lines.append(line)
    return "\n".join(lines)


class Outline:
    """JSON values as `path: value` lines."""

    def __init__(self):
        self.lines = []
        self._step = 0
        self._first_places = {}

    def start_step(self, title):
        self._step += 1
        self.lines.append(f"== step {self._step}: {title}")

    def add(self, path, value):
        text = dumps(value)
        if text in self._first_places:
            self.lines.append(f"{path}: as {self._first_places[text]}")
            return
        if len(text) >= MIN_SHARED_CHARS:
            self._first_places[text] = f"{path} in step {self._step}"
        if len(text) <= MAX_INLINE_CHARS:
            self.lines.append(f"{path}: {text}")
        else:
            self._add_large(path, value)

    def _add_large(self, path, value):
        if isinstance(value, str):
            shown = dumps(value) if len(value) <= MAX_TEXT_CHARS else f"{dumps(value[:100])}… {short_hash(value)}"
            self.lines.append(f"{path}: {shown}")
        elif isinstance(value, dict) and path not in TABLES:
            for key, item in value.items():
                self.add(f"{path}.{key}", item)
        elif isinstance(value, list) and len(value) <= MAX_SPELLED_ITEMS:
            for index, item in enumerate(value):
                self.add(f"{path}[{index}]", item)
        else:
            self.lines.append(f"{path}: {len(value)} items {short_hash(value)}")
            if isinstance(value, list) and all(isinstance(item, dict) for item in value):
                self.lines.append(f"{path}[0]: {dumps(value[0])[:MAX_TEXT_CHARS]}")
                for key in value[0]:
                    self.lines.append(f"{path}[*].{key}: {short_hash([item.get(key) for item in value])}")


class Recorder:
    def __init__(self, project, name, folder=RECORDED):
        self.project, self.name, self.folder = project, name, folder
        self._outline = Outline()
        self._in_full = []
        self._run_numbers = {}
        self._locks = {}

    def run(self, *arguments, verdict=None, code=None):
        """Records a command's JSON, its requests, and any lock that it changed.

        `verdict` and `code` are what the test is about, so that a new recording cannot lose that unnoticed.
        """
        requests = self.project.server.requests
        requests.clear()
        ran = self.project.run(*arguments, "--json")
        self._start_step(f"promptvet {' '.join(map(str, arguments))}")
        self._add("exit", ran.code)
        self._add("json", json.loads(self.normalise(ran.out)))
        self._add_requests(requests)
        for lock in sorted(Path().glob("*.lock")) + sorted(Path().glob("example/*.lock")):
            text = self.normalise(lock.read_bytes().decode())
            if self._locks.get(lock) != text:
                self._locks[lock] = text
                self._add("lock", json.loads(text))
                self._add("lock's bytes", short_hash(text))
        assert verdict in (None, ran.json.get("verdict")), ran.out
        assert code in (None, ran.code), ran.out

    def file(self, path):
        """Records a file line by line, line ends included."""
        self.note(str(path), self.normalise(Path(path).read_bytes().decode()).split("\n"))

    def note(self, title, lines):
        self._start_step(title)
        self._outline.lines += [f"| {line}".replace("\r", "\\r") for line in lines]

    def run_ids(self):
        """Oldest first."""
        return [version.run for version in promptvet.list_runs().runs]

    def check(self):
        in_full = self.project.write("in-full.json", json.dumps(self._in_full, ensure_ascii=False, indent=1))
        assert_recorded(self.name, self._outline.lines, f"Every value and request is in {in_full}", self.folder)

    def normalise(self, text):
        text = text.replace(str(self.project.folder.resolve()), "<folder>")
        text = text.replace(f"127.0.0.1:{self.project.server.server_port}", "127.0.0.1:<port>")
        text = VOLATILE.sub(lambda found: found[0].removesuffix(found[2]) + f'"<{found[1]}>"', text)
        text = re.sub(r"saved on \d{4}-\d\d-\d\d", "saved on <date>", text)
        return RUN_ID.sub(self._run_placeholder, text)

    def _run_placeholder(self, found):
        return f"<run {self._run_numbers.setdefault(found[0], len(self._run_numbers) + 1)}>"

    def _start_step(self, title):
        self._outline.start_step(self.normalise(title))
        self._in_full.append({"step": self.normalise(title)})

    def _add(self, path, value):
        self._outline.add(path, value)
        self._in_full[-1][path] = value

    def _add_requests(self, requests):
        """Sorted, as concurrent calls arrive in any order. The order of a request's own keys is kept."""
        by_model = {}
        for request in requests:
            model = request["model"] if isinstance(request.get("model"), str) else "the agent"
            by_model.setdefault(model, []).append(self.normalise(f"{request.path} {dumps(request)}"))
        for model, texts in sorted(by_model.items()):
            self._outline.lines.append(f"requests to {model}: {len(texts)} {short_hash(sorted(texts))}")
            self._in_full[-1][f"requests to {model}"] = sorted(texts)
