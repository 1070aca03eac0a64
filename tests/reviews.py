"""Projects with something to review, and the page's server as its script uses it."""

import copy
import json
from pathlib import Path

from promptvet.outputs.review.queues import LabelFile
from promptvet.outputs.review.server import create_app
from promptvet.outputs.review.session import ReviewSession
from promptvet.results import Cause
from promptvet.runs.journal.store import open_journal
from support import form, shown, tickets

RUBRIC = {"type": "llm-rubric", "value": "Is polite."}
JUDGES_WORDS = "the judge thinks so"


def drafts(numbers, **fields):
    return tickets(numbers, promptvet_status=lambda n: "draft", **fields)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def judged(project, metric=RUBRIC, train=range(6)):
    """The agent's answer to ticket n is "reply n", and the judge passes the even ones."""

    def script(request):
        if output := shown(request["messages"], "output"):
            return form(JUDGES_WORDS, verdict="fail" if int(output.split()[1]) % 2 else "pass")
        return f"reply {request.number}"

    project.server.script = script
    project.write("train.jsonl", tickets(train))
    project.write("holdout.jsonl", tickets(range(100, 103)))
    project.configure(metrics={"good": metric})


def doubted(project, *ids):
    """An `eval` in which the agent says "returns" to all, and whose diagnosis doubts these labels."""
    project.server.script = lambda request: "returns"
    run_id = project.eval("--split", "all").json["run"]
    with open_journal() as journal:
        run = journal.run(run_id)
        ids = ids or [each.id for each in run.result.cases if not each.passed]
        cause = Cause(where="case", metrics=["correct"], cases=list(ids), examples=[])
        journal.save_finished(run.model_copy(update={"result": run.result.model_copy(update={"diagnosis": [cause]})}))


class Page:
    def __init__(self, labels=None, encoding="utf-8-sig"):
        desk = ReviewSession(Path("experiment.yaml"), LabelFile(labels and Path(labels), encoding))
        self.client = create_app(desk, "en").test_client()
        self.query = {}

    def in_tab(self, tab, lang="en"):
        page = copy.copy(self)
        page.query = {"tab": tab, "lang": lang}
        return page

    def revision(self):
        return self.client.get("/api/revision", query_string=self.query).json["revision"]

    def listing(self, queue):
        return self.state().json["queues"][queue]

    def state(self):
        return self.client.get("/api/state", query_string=self.query)

    def cards(self, queue):
        return self.listing(queue)["cards"]

    def ids(self, queue):
        return [card["id"] for card in self.cards(queue)]

    def decide(self, queue, card, action, adds_label=False, **edits):
        """`card` is one that was fetched earlier, or a position in the queue."""
        card = self.cards(queue)[card] if isinstance(card, int) else card
        decision = {"queue": queue, "key": card["key"], "row": card["row"], "action": action, "edits": edits}
        return self.client.post("/api/decide", json=decision | {"adds_label": adds_label}, query_string=self.query)

    def undo(self):
        return self.client.post("/api/undo", json={}, query_string=self.query)


def texts(card):
    return {field["name"]: field["text"] for field in card["fields"]}
