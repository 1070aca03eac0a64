"""The local web server behind `promptvet review`. `session.py` does the work of its routes.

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

import errno
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import WSGIRequestHandler, make_server

from promptvet.config.files import MAX_CASE_CHARS
from promptvet.errors import InputError, PromptvetError
from promptvet.models.secrets import Secrets
from promptvet.notices import LANGUAGES, Language, Notice, log, say, words
from promptvet.outputs.attachments import attachment_response
from promptvet.outputs.review.cards import ReviewDecision
from promptvet.outputs.review.session import ReviewSession
from promptvet.outputs.review.sources import DecisionRefused

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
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

    @app.get("/attachment/<sha256>")
    def attachment(sha256: str) -> ResponseReturnValue:
        return attachment_response(session.attachments(), sha256)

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


def _is_disk_full(error: BaseException | None) -> bool:
    """Returns whether an error, or one that it was raised in place of, is for lack of space."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    if getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
        return True
    return error is not None and _is_disk_full(error.__context__)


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
