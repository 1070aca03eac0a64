"""An experiment that is made in Python, and whose agent is right only if its prompt has the word MAGIC."""

import promptvet
from promptvet import Experiment, Prompt
from support import LABELS, tickets

BETTER = Prompt("Route the ticket. MAGIC")


def question_of(request):
    return request["messages"][-1]["content"]


def answer(request):
    number = int(question_of(request).split()[2])
    return LABELS[number % 3] if "MAGIC" in str(request["prompts"]) else "unsure"


def router(**keys):
    defaults = {
        "name": "router",
        "prompt": Prompt("Route the ticket."),
        "cases": tickets(range(80)),
        "agent": answer,
        "metrics": {"right": lambda case, transcript: transcript.output == case.expected},
        "proposer": "none",
    }
    return Experiment(**defaults | keys)


def vet(challenger=BETTER, **keys):
    return promptvet.vet(router(**keys), prompts=[challenger])
