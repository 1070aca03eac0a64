"""The review page's server, which answers this machine's browser and no other site."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.serving import WSGIRequestHandler, make_server

from promptvet.config.files import MOST_CASE_CHARS
from promptvet.errors import InputError, PromptvetError
from promptvet.models.redaction import Secrets
from promptvet.notices import LANGUAGES, Language, words
from promptvet.outputs.review.fields import Refused, ReviewDecision
from promptvet.outputs.review.session import Desk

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
    app.config |= {"TRUSTED_HOSTS": [HOST, "localhost"], "MAX_CONTENT_LENGTH": MOST_CASE_CHARS}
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
