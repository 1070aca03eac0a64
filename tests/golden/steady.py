"""Takes the chance out of a run: the server's port and the latencies. Only the standard library is patched."""

import socket
import threading
import time

# Cache keys and fingerprints hold the model's address, so it must be the same in every run.
HOST = "scripted.test"
URL = f"http://{HOST}/v1"


def serve_at_fixed_address(server, monkeypatch):
    """In this process, URL leads to the scripted server."""
    resolve = socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        address = server.server_address if host == HOST else (host, port)
        return resolve(*address, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("no_proxy", f"{HOST},127.0.0.1")
    server.url = URL


def equalise_latencies(monkeypatch):
    """Every call seems to take 10 ms. Real latencies would decide which trials are on the Pareto front."""
    clock = threading.local()

    def perf_counter():
        clock.seconds = getattr(clock, "seconds", 0) + 0.01
        return clock.seconds

    monkeypatch.setattr(time, "perf_counter", perf_counter)
