"""The local web server behind `promptvet review`, and the session that saves and undoes a person's decisions.

The page shows rows of the experiment's case files and label file as cards, in queues (see `queues.py`). A
decision, such as approving a generated case, is written straight to the file. The page's script uses four routes:

    GET  /api/state     returns a ReviewState, with every card
    GET  /api/revision  returns that state's `revision` alone, so that the page can tell when it is out of date
    POST /api/decide    takes a ReviewDecision, and returns the updated Card
    POST /api/undo      takes back the tab's latest decision, and returns an Undone

Each takes `?tab=`, a name that the browser's tab has chosen, and `&lang=`, the language for errors. A decision that no
longer fits the file gets status 409, a mistake in a file or request gets 422, and a full disk gets 507.

The server listens only on loopback, where every local user can reach it. So the page and its routes are all under a
secret path, which only the printed link has. A cookie would not do, as a browser sends it to every port of the host.
"""

import ctypes
import errno
import json
import secrets
import socket
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import WSGIRequestHandler, make_server

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.files import Changes, FileVersion, sharing_rows
from promptvet.cases.lock import exclusive_access, lock_path
from promptvet.config.files import MAX_CASE_CHARS, read_bytes
from promptvet.errors import InputError, PromptvetError
from promptvet.models.secrets import Secrets
from promptvet.notices import LANGUAGES, Language, Notice, log, say, words
from promptvet.outputs.review.cards import Card, Listing, QueueName, ReviewDecision, ReviewState, Undone, value_at
from promptvet.outputs.review.queues import (
    AnswerQueue,
    DraftQueue,
    ImportQueue,
    LabelFile,
    Labels,
    ReviewQueue,
    SuspectQueue,
    label_doubts,
    open_label_file,
)
from promptvet.outputs.review.sources import (
    DecisionRefused,
    ExperimentFiles,
    HoldoutFilter,
    QueueItem,
    ReviewedFile,
    RowKeys,
    Snapshot,
    all_run_ids,
    read_latest_runs,
)
from promptvet.runs.preflight.loading import open_experiment
from promptvet_metrics.records import normal

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# The latest decisions keep a snapshot, so that undoing them restores the file byte for byte. Past either limit, an
# older decision is undone by writing the old values back.
MAX_SNAPSHOTS = 20
MAX_SNAPSHOT_BYTES = 10_000_000


@dataclass
class _SavedDecision:
    """What it takes to undo a decision.

    Attributes:
        tab: The browser tab in which it was made. No other can undo it.
        key: The key of the row after the decision. Together with the index, `row`, it locates the row.
        old_values: The values that the decision replaced.
    """

    tab: str
    queue: QueueName
    key: str
    row: int
    old_values: Changes
    snapshot: Snapshot | None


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
        self._final_keys: set[str] = set()
        self._row_keys: dict[Path, RowKeys] = defaultdict(RowKeys)
        self._versions: dict[Path, FileVersion] = {}
        self._labels = Labels()
        # How often each tab has changed the files. None stands for every other program.
        self._changes: Counter[str | None] = Counter()
        self._open_elsewhere: list[str] = []
        self._run_ids = all_run_ids()
        self.label_problem: str | None = None
        _free_large_blocks_at_once()
        self._load()

    def state(self, tab: str, language: Language) -> Iterator[str]:
        """Returns the JSON of a `ReviewState`, in pieces."""
        with self._up_to_date():
            self._fill_queues()
            state = ReviewState(
                name=self._case_files.experiment.settings.name or self._path.name,
                revision=self._changes.total() - self._changes[tab],
                queues={name: queue.listing() for name, queue in self._queues.items()},
                label_problem=self.label_problem and say(self.label_problem, language),
                open_elsewhere=self._open_elsewhere,
                can_undo=any(saved.tab == tab for saved in self._undo_stack),
            )
        pieces = _json_pieces(state)

        def next_pieces() -> str:
            # No card is made in the middle of a save, and no save waits for a slow browser.
            with self._mutex:
                return "".join(islice(pieces, 50))

        return iter(next_pieces, "")

    def revision(self, tab: str) -> int:
        """Returns the `revision` that `state` would."""
        with self._up_to_date():
            return self._changes.total() - self._changes[tab]

    def decide(self, tab: str, decision: ReviewDecision) -> Card:
        """Saves a decision in its file, and returns the row's new card."""
        with self._up_to_date(), self._editing(decision.queue, decision.key, decision.row) as item:
            queue = self._queues[decision.queue]
            if decision.action not in queue.card(item).actions:
                raise DecisionRefused("changed")
            changes = queue.changes(item, decision)
            old_values = {keys: value_at(item.values, keys) for keys in changes}
            before = item.file.current
            after = before.edited(item.indexes, changes)
            # An edited case must be checked again. So must a rejected case, which loading the experiment skipped.
            self._save(tab, item, after, needs_check=bool(decision.edits) or status_of(item.case) == REJECTED)

            key = item.key
            self._decided_keys[decision.queue].add(key)
            self._remember(_SavedDecision(tab, decision.queue, key, item.index, old_values, Snapshot(before, after)))
            new_item = self._find_item(decision.queue, key, item.index)
            if decision.adds_label and new_item.case.expected is not None:
                self._labels.add([normal(new_item.case.expected)])
            return queue.card(new_item)

    def undo(self, tab: str) -> Undone:
        """Takes back a tab's latest decision. What other tabs and programs have changed since then is kept."""
        with self._up_to_date():
            position = max((index for index, saved in enumerate(self._undo_stack) if saved.tab == tab), default=None)
            if position is None:
                raise DecisionRefused("nothing_to_undo")
            latest, *later = self._undo_stack[position:]
            try:
                # Another tab may have made the same decision again, which leaves the row as it was.
                if any((saved.key, saved.row) == (latest.key, latest.row) for saved in later):
                    raise DecisionRefused("changed")
                with self._editing(latest.queue, latest.key, latest.row) as item:
                    current = item.file.current
                    before = latest.snapshot.restored(current) if latest.snapshot else None
                    self._save(tab, item, before or current.edited(item.indexes, latest.old_values), needs_check=False)
            except DecisionRefused:
                del self._undo_stack[position]
                raise DecisionRefused("changed_since") from None
            del self._undo_stack[position]
            return Undone(queue=latest.queue, key=item.key, row=item.index)

    def _save(self, tab: str, item: QueueItem, version: FileVersion, needs_check: bool) -> None:
        if item.file is self._label_file:
            item.file.save(version)
        else:
            self._case_files.save(item, version, needs_check)
        self._versions[item.file.path] = version
        self._changes[tab] += 1

    def _remember(self, decision: _SavedDecision) -> None:
        """Adds a decision to those that can be undone, and drops the snapshots that are past the limits."""
        size = 0
        for count, older in enumerate(reversed(self._undo_stack), 2):
            size += len(older.snapshot.old_bytes) if older.snapshot else 0
            if count > MAX_SNAPSHOTS or size > MAX_SNAPSHOT_BYTES:
                older.snapshot = None
        self._undo_stack.append(decision)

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
                    self._final_keys |= keys
                    keys.clear()
                self._changes[None] += 1
            if self._loaded_from != self._experiment_and_lock() or self._case_files.have_changed():
                self._load()
            elif self._label_file and self._label_file.has_changed():
                self._fill_queues()
                self._changes[None] += 1
            files = [*self._case_files.files, *filter(None, [self._label_file])]
            open_elsewhere = [file.path.name for file in files if file.is_open_elsewhere()]
            if open_elsewhere != self._open_elsewhere:
                self._open_elsewhere = open_elsewhere
                self._changes[None] += 1
            yield

    @contextmanager
    def _editing(self, queue: QueueName, key: str, row: int) -> Iterator[QueueItem]:
        """Yields an item as it is on disk. Its file's other writers wait."""
        item = self._find_item(queue, key, row)
        with exclusive_access(item.file.path):
            if item.file.has_changed():
                self._load()
                item = self._find_item(queue, key, row)
            yield item

    def _find_item(self, queue: QueueName, key: str, row: int) -> QueueItem:
        """Returns the item with this key, even if its row has moved. Among equal rows, it is the nearest to `row`."""
        matches = [item for item in self._queues[queue].items() if item.key == key]
        if not matches:
            raise DecisionRefused("final" if key in self._final_keys and queue != "answers" else "changed")
        return min(matches, key=lambda item: abs(item.index - row))

    def _load(self) -> None:
        # This is cleared first, so that if loading fails, the next request tries again.
        self._loaded_from: list[bytes] = []
        with sharing_rows(self._versions):
            experiment = open_experiment(self._path, searching=False, calling=False)
            self._case_files = ExperimentFiles(experiment, self._row_keys)
        self._labels.add(self._case_files.labels())
        self._fill_queues()
        self._loaded_from = self._experiment_and_lock()
        self._changes[None] += 1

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
            with sharing_rows(self._versions):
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
            "drafts": DraftQueue(self._case_files, self._labels, self._decided_keys["drafts"]),
            "imports": ImportQueue(self._case_files, self._labels, self._decided_keys["imports"]),
            "suspects": SuspectQueue(self._case_files, self._labels, doubts),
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

    def page_language() -> Language:
        return next((code for code in LANGUAGES if code == request.args.get("lang")), language)

    @app.get("/api/state")
    def state() -> Response:
        return Response(session.state(_tab(), page_language()), mimetype="application/json")

    @app.get("/api/revision")
    def revision() -> ResponseReturnValue:
        return {"revision": session.revision(_tab())}

    @app.post("/api/decide")
    def decide() -> ResponseReturnValue:
        return session.decide(_tab(), ReviewDecision.model_validate_json(request.get_data())).model_dump()

    @app.post("/api/undo")
    def undo() -> ResponseReturnValue:
        return session.undo(_tab()).model_dump()

    @app.errorhandler(Exception)
    def explain(error: Exception) -> ResponseReturnValue:
        if isinstance(error, HTTPException):
            return error
        if isinstance(error, DecisionRefused):
            return {"why": error.why, **error.facts}, 409
        if _is_disk_full(error):
            return {"why": "disk_full"}, 507
        detail = say(Secrets().hide_in_message(str(error)), page_language())
        if isinstance(error, PromptvetError | ValidationError):
            return {"why": "mistake", "detail": detail}, 422
        log.error(type(error).__name__, exc_info=error)
        return {"why": "unexpected", "detail": detail}, 500

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app


@contextmanager
def serve(app: Flask, port: int | None) -> Iterator[str]:
    """Yields the page's secret link, and serves it until the block ends. Raises InputError if the port is taken."""
    secret = secrets.token_hex(16)
    refusal = Forbidden(" ".join(map(Notice("review.wrong_link").say, LANGUAGES)))
    guarded = DispatcherMiddleware(refusal, {f"/{secret}": app})
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError:
        raise InputError(Notice("review.port_in_use", port=str(port))) from None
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


def _tab() -> str:
    return request.args.get("tab", "")


def _json_pieces(value: Any) -> Iterator[str]:
    """Yields a value's JSON, with each card of a state as a piece of its own."""
    if isinstance(value, ReviewState | Listing | dict):
        yield "{"
        for number, (name, member) in enumerate(dict(value).items()):
            yield f"{',' if number else ''}{json.dumps(name)}:"
            yield from _json_pieces(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for number, card in enumerate(value):
            yield ("," if number else "") + _to_json(card)
        yield "]"
    else:
        yield _to_json(value)


def _to_json(value: Any) -> str:
    # Pydantic's own encoder would leave a UTF-8 copy attached to each text that is not ASCII.
    return json.dumps(value, ensure_ascii=False, default=vars)


def _is_disk_full(error: BaseException | None) -> bool:
    """Returns whether an error, or one that it was raised in place of, is for lack of space."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    if getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
        return True
    return error is not None and _is_disk_full(error.__context__)


def _free_large_blocks_at_once() -> None:
    """Stops glibc from keeping freed copies of a large file, of which it would keep two for each thread."""
    if sys.platform == "linux":
        mmap_threshold_option = -3
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(mmap_threshold_option, 1 << 20)


def _refuse_other_sites() -> None:
    """Guards against cross-site request forgery, by refusing any request that another website made."""
    # The link may be clicked in another page, such as a notebook. Opening the page changes nothing.
    if request.endpoint == "page" and request.headers.get("Sec-Fetch-Mode") == "navigate":
        return
    own_origin = request.host_url.removesuffix("/")
    sent_by = request.headers.get("Sec-Fetch-Site", "none")
    if request.headers.get("Origin", own_origin) != own_origin or sent_by not in ("none", "same-origin"):
        abort(403, " ".join(map(Notice("review.other_site").say, LANGUAGES)))
    # Another site's form cannot send JSON, even from a browser that names no origin.
    if request.method == "POST" and not request.is_json:
        abort(415)
