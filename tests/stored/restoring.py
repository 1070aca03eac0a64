"""The projects in `samples/`, as a release left them, and the scripted model that their runs talked to."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

from support import LABELS, form

SAMPLES = Path(__file__).parent / "samples"


def restore(name, folder):
    shutil.copytree(SAMPLES / name, folder, dirs_exist_ok=True)
    (folder / ".promptvet").mkdir()
    dump = (folder / "journal.sql").read_text("utf-8")
    with closing(sqlite3.connect(folder / ".promptvet" / "journal.db")) as journal:
        journal.executescript(dump.replace("PROJECT", str(folder.resolve())))


def request_hash(request):
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:12]


def model(request):
    """The proposer, the judge and the model under test. A word in the prompt decides how well that does."""
    if request["model"] == "writer":
        return form(new_instruction="Route the ticket by its number. FAIR")
    if "<verdict>" in request["messages"][0]["content"]:
        return form(verdict="fail" if "unsure" in request.question else "pass")
    prompt, number = request.prompt, request.number
    if "BOLD" in prompt:
        return f"{request.label}, we guarantee" if number == 103 else request.label
    if "POOR" in prompt:
        return request.label if number < 100 else "unsure"
    examples = [message["content"] for message in request["messages"][:-1] if message["role"] == "assistant"]
    if "MAGIC" in prompt or "again" in request.question or request["model"] == "cheap":
        return request.label
    if request.label in examples or ("FAIR" in prompt and number % 2):
        return request.label
    return request.label if number % 8 == 0 else Random(number).choice(["unsure", LABELS[(number + 1) % 3]])
