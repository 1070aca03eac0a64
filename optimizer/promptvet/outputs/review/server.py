"""The local web server behind `promptvet review`, and the session that saves and undoes a person's decisions.

The page shows rows of the experiment's case files and label file as cards, in queues (see `queues.py`). A
decision, such as approving a generated case, is written straight to the file. The page's script uses three routes:

    GET  /api/state     returns a ReviewState, with every card
    POST /api/decide    takes a ReviewDecision, and returns the updated Card
    POST /api/undo      takes back the latest decision, and returns an Undone

A decision that no longer fits the file gets status 409, and a mistake in a file or request gets 422.

The server listens only on loopback, where every local user can reach it. So the page and its routes are all under a
secret path, which only the printed link has. A cookie would not do, as a browser sends it to every port of the host.
"""

import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import Forbidden
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import WSGIRequestHandler, make_server

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.files import CaseFile, Changes, Save
from promptvet.cases.lock import exclusive_access, lock_path
from promptvet.config.files import MAX_CASE_CHARS, read_bytes
from promptvet.errors import InputError, PromptvetError
from promptvet.models.secrets import Secrets
from promptvet.notices import LANGUAGES, Language, words
from promptvet.outputs.attachments import attachment_response
from promptvet.outputs.review.cards import Card, QueueName, ReviewDecision, ReviewState, Undone, value_at
from promptvet.outputs.review.queues import (
    AnswerQueue,
    DraftQueue,
    ImportQueue,
    LabelFile,
    ReviewQueue,
    SuspectQueue,
    label_doubts,
    open_label_file,
)
from promptvet.outputs.review.sources import (
    DecisionRefused,
    ExperimentFiles,
    FileVersion,
    HoldoutFilter,
    QueueItem,
    ReviewedFile,
    RowKeys,
    all_run_ids,
    read_latest_runs,
)
from promptvet.runs.preflight.loading import open_experiment

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# This many of the latest decisions keep a copy of the whole file, so that undoing them restores it byte for byte.
# An older decision is undone by writing the old values back.
MAX_SNAPSHOTS = 20


@dataclass
class _SavedDecision:
    """What it takes to undo a decision.

    Attributes:
        key: The key of the row after the decision. Together with the index, `row`, it locates the row.
        old_values: The values that the decision replaced.
        snapshot: The file before the decision, and its content after it.
    """

    queue: QueueName
    key: str
    row: int
    old_values: Changes
    snapshot: tuple[FileVersion, bytes] | None


class ReviewSession:
    """The queues of one experiment, and the decisions that can be undone.

    Each public method first reloads any file that has changed on disk. It raises InputError for a mistake in the files,
    and DecisionRefused for a decision that no longer fits them. `label_problem` says why the label file cannot be read.
    """

    def __init__(self, experiment: Path, labels: LabelFile) -> None:
        self._path = experiment
        self._wanted_labels = labels
        self._mutex = threading.Lock()
        self._undo_stack: list[_SavedDecision] = []
        self._decided_keys: dict[QueueName, set[str]] = defaultdict(set)
        self._row_keys = RowKeys()
        self._run_ids = all_run_ids()
        self.label_problem: str | None = None
        self._load()

    def state(self) -> ReviewState:
        """Returns all that the page shows."""
        with self._up_to_date():
            self._fill_queues()
            files = [*self._case_files.files, *filter(None, [self._label_file])]
            return ReviewState(
                name=self._case_files.experiment.settings.name or self._path.name,
                queues={name: queue.listing() for name, queue in self._queues.items()},
                label_problem=self.label_problem,
                open_elsewhere=[file.path.name for file in files if file.is_open_elsewhere()],
                can_undo=bool(self._undo_stack),
            )

    def decide(self, decision: ReviewDecision) -> Card:
        """Saves a decision in its file, and returns the row's new card."""
        with self._up_to_date(), self._editing(decision.queue, decision.key, decision.row) as (item, save):
            queue = self._queues[decision.queue]
            if decision.action not in queue.card(item).actions:
                raise DecisionRefused("changed")
            changes = queue.changes(item, decision)
            old_values = {keys: value_at(item.values, keys) for keys in changes}
            before = item.file.current
            after = before.edited(item.indexes, changes)
            # An edited case must be checked again. So must a rejected case, which loading the experiment skipped.
            if decision.queue != "answers" and (decision.edits or status_of(item.case) == REJECTED):
                self._case_files.accept_edit(item, after)
            item.file.save(after, save)

            key = item.key
            self._decided_keys[decision.queue].add(key)
            self._undo_stack.append(
                _SavedDecision(decision.queue, key, item.index, old_values, (before, after.content))
            )
            for older in self._undo_stack[:-MAX_SNAPSHOTS]:
                older.snapshot = None
            return queue.card(_find_item(queue.items(), key, item.index))

    def undo(self) -> Undone:
        """Takes back the latest decision. Changes that other programs have made to the file since then are kept."""
        with self._up_to_date():
            if not self._undo_stack:
                raise DecisionRefused("nothing_to_undo")
            latest = self._undo_stack[-1]
            try:
                with self._editing(latest.queue, latest.key, latest.row) as (item, save):
                    before, content_after = latest.snapshot or (None, None)
                    if not before or content_after != item.file.current.content:
                        before = item.file.current.edited(item.indexes, latest.old_values)
                    item.file.save(before, save)
            except DecisionRefused:
                self._undo_stack.pop()
                raise DecisionRefused("changed_since") from None
            self._undo_stack.pop()
            return Undone(queue=latest.queue, key=item.key, row=item.index)

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Reloads whatever has changed on disk, and makes other requests and this experiment's `cases add` wait."""
        with self._mutex, exclusive_access(self._path):
            run_ids = all_run_ids()
            if run_ids != self._run_ids:
                # A new run may have scored an approved case. Withdrawing a case after seeing its result would bias
                # the scores, so earlier decisions become final.
                self._run_ids = run_ids
                self._undo_stack.clear()
                for keys in self._decided_keys.values():
                    keys.clear()
            if self._loaded_from != self._experiment_and_lock() or self._case_files.have_changed():
                self._load()
            elif self._label_file and self._label_file.has_changed():
                self._fill_queues()
            yield

    @contextmanager
    def _editing(self, queue: QueueName, key: str, row: int) -> Iterator[tuple[QueueItem, Save]]:
        """Yields an item as it is on disk, and the function that saves its file. That file's other writers wait."""
        item = _find_item(self._queues[queue].items(), key, row)
        with CaseFile.writing([item.file.path]) as save:
            if item.file.has_changed():
                self._load()
                item = _find_item(self._queues[queue].items(), key, row)
            yield item, save

    def _load(self) -> None:
        # This is cleared first, so that if loading fails, the next request tries again.
        self._loaded_from: list[bytes] = []
        experiment = open_experiment(self._path, searching=False, calling=False)
        self._case_files = ExperimentFiles(experiment, self._row_keys)
        self._fill_queues()
        self._loaded_from = self._experiment_and_lock()

    def _experiment_and_lock(self) -> list[bytes]:
        """Returns the content of the experiment file and its lock file, to detect changes to either."""
        return [read_bytes(path) for path in (self._path, lock_path(self._path)) if path.exists()]

    def _fill_queues(self) -> None:
        """Rebuilds the queues from the loaded case files, the latest runs and the label file."""
        experiment = self._case_files.experiment
        latest = read_latest_runs(self._path)
        holdout_filter = HoldoutFilter(experiment.cases, experiment.scoring)
        doubts = label_doubts(latest.runs, holdout_filter)
        try:
            label_file = open_label_file(experiment, self._wanted_labels, latest, holdout_filter, self._row_keys)
            doubted = [doubt.attempt for doubt in doubts.values() if doubt.attempt]
            answers = AnswerQueue(experiment, label_file, holdout_filter, doubted)
            self.label_problem = None
        except InputError as error:
            # A bad label file only empties the answers queue. The other queues still work.
            label_file = None
            answers = AnswerQueue(experiment, None, holdout_filter, [])
            self.label_problem = str(error)
        self._label_file: ReviewedFile | None = label_file
        self._queues: dict[QueueName, ReviewQueue] = {
            "drafts": DraftQueue(self._case_files, self._decided_keys["drafts"]),
            "imports": ImportQueue(self._case_files, self._decided_keys["imports"]),
            "suspects": SuspectQueue(self._case_files, doubts),
            "answers": answers,
        }


def create_app(session: ReviewSession, language: Language) -> Flask:
    """Returns the web app for a session. The page opens in `language`, and can switch to the other."""
    app = Flask(__name__)
    # TRUSTED_HOSTS prevents DNS rebinding, where another site points its own name at this machine to pass as the page.
    app.config |= {"TRUSTED_HOSTS": [HOST, "localhost"], "MAX_CONTENT_LENGTH": MAX_CASE_CHARS}
    app.before_request(_refuse_other_sites)

    @app.get("/")
    def page() -> str:
        catalogues = {code: words("review", code) for code in LANGUAGES}
        return render_template("page.html", language=language, words=catalogues)

    @app.get("/api/state")
    def state() -> Response:
        return _json_response(session.state())

    @app.get("/attachment/<sha256>")
    def attachment(sha256: str) -> ResponseReturnValue:
        cards = [card for listing in session.state().queues.values() for card in listing.cards]
        return attachment_response([part for card in cards for part in card.attachments], sha256)

    @app.post("/api/decide")
    def decide() -> Response:
        return _json_response(session.decide(ReviewDecision.model_validate_json(request.get_data())))

    @app.post("/api/undo")
    def undo() -> Response:
        return _json_response(session.undo())

    @app.errorhandler(DecisionRefused)
    def refused(error: DecisionRefused) -> ResponseReturnValue:
        return {"why": error.why}, 409

    @app.errorhandler(PromptvetError)
    @app.errorhandler(ValidationError)
    def invalid_input(error: Exception) -> ResponseReturnValue:
        return {"why": "mistake", "detail": Secrets().hide_in_message(str(error))}, 422

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app


@contextmanager
def serve(app: Flask, port: int | None) -> Iterator[str]:
    """Yields the page's secret link, and serves it until the block ends. Raises InputError if the port is taken."""
    secret = secrets.token_hex(16)
    refusal = Forbidden("Open the whole link that `promptvet review` printed. It is new each time the command starts.")
    guarded = DispatcherMiddleware(refusal, {f"/{secret}": app})
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError:
        raise InputError(f"--port: {port} is in use, or not allowed. Give another, or leave the option out.") from None
    with listener:
        port = int(listener.getsockname()[1])
        server = make_server(HOST, port, guarded, threaded=True, request_handler=_QuietHandler, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://{HOST}:{port}/{secret}/"
        finally:
            server.shutdown()
            server.server_close()


class _QuietHandler(WSGIRequestHandler):
    """A handler that prints no line for each request."""

    def log_request(self, *arguments: Any, **options: Any) -> None:
        """Logs nothing."""


def _find_item(items: Sequence[QueueItem], key: str, row: int) -> QueueItem:
    """Returns the item with this key, even if its row has moved. Among identical rows, it is the nearest to `row`."""
    matches = [item for item in items if item.key == key]
    if not matches:
        raise DecisionRefused("changed")
    return min(matches, key=lambda item: abs(item.index - row))


def _json_response(record: BaseModel) -> Response:
    return Response(record.model_dump_json(), mimetype="application/json")


def _refuse_other_sites() -> None:
    """Guards against cross-site request forgery, by refusing any request that another website made."""
    # The link may be clicked in another page, such as a notebook. Opening the page changes nothing.
    if request.endpoint == "page" and request.headers.get("Sec-Fetch-Mode") == "navigate":
        return
    own_origin = request.host_url.removesuffix("/")
    sent_by = request.headers.get("Sec-Fetch-Site", "none")
    if request.headers.get("Origin", own_origin) != own_origin or sent_by not in ("none", "same-origin"):
        abort(403, "Other sites may not use this page. Paste its link into the address bar.")
    # Another site's form cannot send JSON, even from a browser that names no origin.
    if request.method == "POST" and not request.is_json:
        abort(415)
