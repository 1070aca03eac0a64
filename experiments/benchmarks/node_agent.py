"""The node-agent example on a real model. This script serves the model on loopback, for the agent to call."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common import arguments, optimize, print_table

import promptvet
from promptvet.models.local import local_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PORT = 18434


class Chat(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = local_model(MODEL).complete(request.pop("messages"), request, attempt=0)
        usage = {"prompt_tokens": reply.input_tokens, "completion_tokens": reply.output_tokens}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply.output}}], "usage": usage}).encode())

    def log_message(self, *arguments: object) -> None:
        pass


if __name__ == "__main__":
    options = arguments(__doc__, seeds=[0], data=False)
    local_model(MODEL)
    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", PORT), Chat).serve_forever, daemon=True).start()
    results = {}
    for seed in options.seeds:
        if not (folder := options.work / f"node-agent-{seed}").exists():
            path = promptvet.init(folder, example="node-agent")
            text = path.read_text().replace("qwen2.5:14b", MODEL).replace("localhost:11434", f"127.0.0.1:{PORT}")
            path.write_text(f"{text}proposer: none\n")
        results[seed] = optimize(folder, seed)
    print_table(results)
