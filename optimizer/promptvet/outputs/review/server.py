"""The review page's server, and its session, which saves and undoes decisions."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.serving import WSGIRequestHandler, make_server

from promptvet.cases.editing import Changes
from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.lock import lock_path, taking_turns
from promptvet.config.files import MAX_CASE_CHARS, read_bytes
from promptvet.errors import InputError, PromptvetError
from promptvet.models.redaction import Secrets
from promptvet.notices import LANGUAGES, Language, words
from promptvet.outputs.review.fields import Card, QueueItem, QueueName, ReviewDecision, ReviewState, Undone, value_at
from promptvet.outputs.review.queues import AnswerQueue, Drafts, LabelFile, Queue, Suspects, doubts_in, open_labels
from promptvet.outputs.review.row_file import FileVersion, Refused, RowFile
from promptvet.outputs.review.sources import CaseFiles, Showable, read_history, run_ids
from promptvet.runs.preflight.loading import open_experiment

# So many of the latest decisions keep the whole file as it was, to be undone byte for byte.
WHOLE_FILES_KEPT = 20


@dataclass
class _Step:
    """A saved decision. `key` and `row` find its row, and `undoing` has the values that it replaced."""

    queue: QueueName
    key: str
    row: int
    undoing: Changes
    before_and_after: tuple[FileVersion, bytes] | None


class Desk:
    """Raises InputError for a mistake in the files, and Refused for a decision that no longer fits them."""

    def __init__(self, experiment: Path, labels: LabelFile) -> None:
        self._experiment, self._labels = experiment, labels
        self._turn = threading.Lock()
        self._steps: list[_Step] = []
        self._decided: set[str] = set()
        self._runs = run_ids()
        self.label_problem: str | None = None
        self._load()

    def state(self) -> ReviewState:
        with self._current():
            self._fill_queues()
            return ReviewState(
                name=self._cases.setup.settings.name or self._experiment.name,
                queues={name: queue.listing() for name, queue in self._queues.items()},
                label_problem=self.label_problem,
                open_elsewhere=[each.path.name for each in self._files() if each.is_open_elsewhere()],
                can_undo=bool(self._steps),
            )

    def decide(self, decision: ReviewDecision) -> Card:
        with self._current():
            queue = self._queues[decision.queue]
            item = _find(queue.items(), decision.key, decision.row)
            if decision.action not in queue.card(item).actions:
                raise Refused("changed")
            changes, before = queue.changes(item, decision), item.file.now
            undoing = {keys: value_at(item.values, keys) for keys in changes}
            after = before.edited([item.index, *item.more], changes)
            if decision.queue != "answers" and (decision.edits or status_of(item.case) == REJECTED):
                self._cases.admit(item, after)
            item.file.save(after)
            self._decided.add(key := after.keys[item.index])
            self._steps.append(_Step(decision.queue, key, item.index, undoing, (before, after.content)))
            for step in self._steps[:-WHOLE_FILES_KEPT]:
                step.before_and_after = None
            return queue.card(_find(queue.items(), key, item.index))

    def undo(self) -> Undone:
        """Takes back the latest decision, and nothing that anyone has changed since."""
        with self._current():
            if not self._steps:
                raise Refused("nothing_to_undo")
            step = self._steps[-1]
            try:
                item = _find(self._queues[step.queue].items(), step.key, step.row)
            except Refused:
                self._steps.pop()
                raise Refused("changed_since") from None
            if step.before_and_after and step.before_and_after[1] == item.file.now.content:
                restored = step.before_and_after[0]
            else:
                restored = item.file.now.edited([item.index, *item.more], step.undoing)
            item.file.save(restored)
            self._steps.pop()
            return Undone(queue=step.queue, key=item.key, row=item.index)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """One request at a time, and in turn with `cases add` and other pages, on the files as they are now."""
        with self._turn, taking_turns(self._experiment):
            if (runs := run_ids()) != self._runs:
                # That run may have tested an approved case, which must not be taken back for its result.
                self._runs = runs
                self._steps.clear()
                self._decided.clear()
            if self._settings != self._read_settings() or self._cases.have_changed():
                self._load()
            elif self._sheet and self._sheet.has_changed():
                self._fill_queues()
            yield

    def _load(self) -> None:
        # Should this fail, the next request tries again.
        self._settings: list[bytes] = []
        self._cases = CaseFiles(open_experiment(self._experiment, searching=False, calling=False))
        self._fill_queues()
        self._settings = self._read_settings()

    def _read_settings(self) -> list[bytes]:
        return [read_bytes(each) for each in (self._experiment, lock_path(self._experiment)) if each.exists()]

    def _fill_queues(self) -> None:
        setup, history = self._cases.setup, read_history(self._experiment)
        showable = Showable(setup.cases)
        doubts = doubts_in(history.runs, showable)
        failures = [each.result for each in doubts.values()]
        try:
            sheet = open_labels(setup, self._labels, history, showable)
            answers, self.label_problem = AnswerQueue(setup, sheet, showable, failures), None
        except InputError as error:
            # The other two queues do not need that file.
            sheet, answers, self.label_problem = None, AnswerQueue(setup, None, showable, []), str(error)
        self._queues: dict[QueueName, Queue] = {
            "drafts": Drafts(self._cases, self._decided),
            "suspects": Suspects(self._cases, doubts),
            "answers": answers,
        }
        self._sheet = sheet

    def _files(self) -> list[RowFile]:
        return [*self._cases.files, *filter(None, [self._sheet])]


def _find(items: Sequence[QueueItem], key: str, row: int) -> QueueItem:
    """Rows may have moved. Of several equal ones, it is the nearest."""
    if not (found := [each for each in items if each.key == key]):
        raise Refused("changed")
    return min(found, key=lambda each: abs(each.index - row))


HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(desk: Desk, language: Language) -> Flask:
    app = Flask(__name__)
    # Another site can point a name of its own at this machine, and would then count as the same origin.
    app.config |= {"TRUSTED_HOSTS": [HOST, "localhost"], "MAX_CONTENT_LENGTH": MAX_CASE_CHARS}
    app.before_request(_refuse_other_sites)

    @app.get("/")
    def page() -> str:
        return render_template("page.html", language=language, words={e: words("review", e) for e in LANGUAGES})

    @app.get("/api/state")
    def state() -> Response:
        return _json(desk.state())

    @app.post("/api/decide")
    def decide() -> Response:
        return _json(desk.decide(ReviewDecision.model_validate_json(request.get_data())))

    @app.post("/api/undo")
    def undo() -> Response:
        return _json(desk.undo())

    @app.errorhandler(Refused)
    def refused(error: Refused) -> ResponseReturnValue:
        return {"why": error.why}, 409

    @app.errorhandler(PromptvetError)
    @app.errorhandler(ValidationError)
    def mistaken(error: Exception) -> ResponseReturnValue:
        return {"why": "mistake", "detail": Secrets().hide_in_message(str(error))}, 422

    @app.after_request
    def guard(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app


def _json(record: BaseModel) -> Response:
    return Response(record.model_dump_json(), mimetype="application/json")


def _refuse_other_sites() -> None:
    own = request.host_url.removesuffix("/")
    sent_by = request.headers.get("Sec-Fetch-Site", "none")
    if request.headers.get("Origin", own) != own or sent_by not in ("none", "same-origin"):
        abort(403, "Other sites may not use this page. Paste its link into the address bar.")
    # Another site's form cannot send JSON, even from a browser that names no origin.
    if request.method == "POST" and not request.is_json:
        abort(415)


class _Unlogged(WSGIRequestHandler):
    def log_request(self, *arguments: Any, **options: Any) -> None:
        pass


@contextmanager
def serve(app: Flask, port: int | None) -> Iterator[str]:
    """Yields the page's link, and serves it until the block ends."""
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError:
        raise InputError(f"--port: {port} is in use, or not allowed. Give another, or leave the option out.") from None
    with listener:
        port = int(listener.getsockname()[1])
        server = make_server(HOST, port, app, threaded=True, request_handler=_Unlogged, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://{HOST}:{port}/"
        finally:
            server.shutdown()
            server.server_close()
