import pytest

from golden.recorder import Recorder
from golden.steady import equalise_latencies, serve_at_fixed_address
from support import tickets


@pytest.fixture
def golden(project, monkeypatch, request):
    equalise_latencies(monkeypatch)
    name = request.node.name.removeprefix("test_").replace("[", "-").removesuffix("]")
    return Recorder(project, name)


@pytest.fixture
def small(project, server, monkeypatch):
    """Tickets 0 to 11 are train and 100 to 115 are held out. `edit.md` is a challenger, and the search's variant."""
    serve_at_fixed_address(server, monkeypatch)
    project.write("train.jsonl", tickets(range(12)))
    project.write("holdout.jsonl", tickets(range(100, 116)))
    project.write("edit.md", "Route the ticket. MAGIC")
    project.configure(
        models={"main": project.model("main")}, search={"examples": 0, "prompts": ["edit.md"]}, run={"concurrency": 1}
    )
    return project
