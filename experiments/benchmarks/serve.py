"""Serves the local models on loopback, with thinking off, so that many runs share one copy of each."""

import threading

from experiments.benchmarks.harness.files import add_port_option
from experiments.benchmarks.harness.servers import JsonServer
from promptvet.errors import CaseError, EvaluationError


def add_arguments(parser):
    """Adds the server's options."""
    add_port_option(parser)


def run(options):
    """Serves until the process is stopped."""
    with JsonServer(generate, options.port):
        print(f"Serving on port {options.port}. A model is loaded by its first request.", flush=True)
        threading.Event().wait()


def generate(request):
    """Returns a local model's reply, in the form that is recorded. Raises LookupError if it cannot answer."""
    # Importing torch takes seconds, which `--help` need not wait for.
    from promptvet.models.local import local_model

    params = {name: request[name] for name in ("max_tokens", "temperature", "stop")}
    params["chat_template_kwargs"] = {"enable_thinking": False}
    try:
        reply = local_model(request["model"]).complete(request["messages"], params, 0)
    except (CaseError, EvaluationError) as error:
        raise LookupError(str(error)) from error
    return {"text": reply.output, "tokens": [reply.input_tokens, reply.output_tokens], "cut": reply.truncated}
