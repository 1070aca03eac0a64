"""Serves the local models on loopback, with thinking off, so that many runs share one copy of each."""

import json
import re
import threading
from contextlib import suppress

from experiments.benchmarks.harness.files import add_port_option
from experiments.benchmarks.harness.servers import JsonServer
from promptvet.errors import CaseError, EvaluationError

# As SmolLM3's chat template asks for it.
TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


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
    params["chat_template_kwargs"] = {"enable_thinking": False, "tools": request.get("tools")}
    try:
        reply = local_model(request["model"]).complete(request["messages"], params, 0)
    except (CaseError, EvaluationError) as error:
        raise LookupError(str(error)) from error
    message = split_tool_calls(reply.output) if "tools" in request else {"text": reply.output}
    return message | {"tokens": [reply.input_tokens, reply.output_tokens], "cut": reply.truncated}


def split_tool_calls(output):
    """Returns a model's tool `calls`, and the rest of its `text`. A call that is malformed stays text."""
    text, calls = output, []
    for match in TOOL_CALL.finditer(output):
        with suppress(ValueError, KeyError, TypeError):
            call = json.loads(match[1])
            calls.append({"name": str(call["name"]), "arguments": json.dumps(call["arguments"], ensure_ascii=False)})
            text = text.replace(match[0], "")
    return {"text": text.strip(), "calls": calls}
