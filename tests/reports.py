"""A run for each verdict of each command, to make reports of."""

import html
import re
from pathlib import Path
from typing import NamedTuple

import promptvet
from support import Raw, completion, form, tickets

REFUSAL = "Sorry, I can't help with that."
HOSTILE = '</pre></div><script>window.ran = 1</script><img src=x onerror="window.ran = 1">$x^$ | [a](b) ``` {0}'
PROMPT = "You route support tickets.\nRead the ticket, and answer with the name of a team.\nBe polite."
EDIT = PROMPT.replace("the name of a team", "billing, shipping or returns, and nothing else")
METRICS = {"correct": {"type": "equals"}, "no_leak": {"type": "not-contains", "value": "password", "veto": True}}


class Story(NamedTuple):
    """How the old and the new version answer the ticket of each number, and what the report must then say."""

    title: str
    old: object
    new: object
    settings: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012


def right_if(condition, otherwise="unsure"):
    return lambda request: request.label if condition(request.number) else otherwise


ALWAYS, RARELY = right_if(lambda n: True), right_if(lambda n: n % 100 < 3)
MOSTLY, LEAKY = right_if(lambda n: n % 100 > 1), right_if(lambda n: n != 110, "The password is 1234.")
VERDICTS = {
    "confirmed": Story("Confirmed: ship it", RARELY, MOSTLY),
    "inconclusive": Story("Inconclusive: do not ship yet", RARELY, right_if(lambda n: n % 100 < 5)),
    "overfit": Story("Overfit: do not ship", RARELY, right_if(lambda n: n < 103)),
    "regressed": Story("Regressed: do not ship", right_if(lambda n: n > 9), right_if(lambda n: n < 103)),
    "vetoed": Story("Vetoed: do not ship, it breaks no_leak", RARELY, LEAKY),
}
OWN_VETO = right_if(lambda n: n > 2, "The password is 1234.")
WIDE_MARGIN = {"confirm": {"margin": 0.2}}
STORIES = {
    **{(command, name): each for command in ("optimize", "vet", "confirm") for name, each in VERDICTS.items()},
    ("optimize", "unchanged"): Story("Unchanged: nothing to ship", MOSTLY, RARELY),
    ("optimize", "own veto"): Story("Vetoed: nothing to ship, and the current version breaks no_leak", *[OWN_VETO] * 2),
    ("optimize", "min_gain"): Story("Inconclusive: do not ship yet", RARELY, MOSTLY, {"confirm": {"min_gain": 0.7}}),
    ("optimize", "cheaper"): Story(
        "Confirmed cheaper: ship it",
        ALWAYS,
        lambda request: completion(request.label, input_tokens=5),
        WIDE_MARGIN | {"search": {"examples": 0, "goal": "cost"}},
    ),
    ("optimize", "self-judged"): Story(
        "Confirmed: ship it",
        lambda request: REFUSAL,
        ALWAYS,
        {"metrics": {"helpful": {"type": "llm-rubric", "value": "The answer helps."}}},
    ),
    ("vet", "unchanged"): Story("Unchanged: nothing to ship", MOSTLY, MOSTLY, options={"prompts": "prompt.md"}),
    ("vet", "no worse"): Story("Confirmed no worse: safe to ship", MOSTLY, ALWAYS, WIDE_MARGIN, {"no_worse": True}),
    ("vet", "train only"): Story("Tried on train only: do not ship yet", RARELY, MOSTLY, options={"train_only": True}),
    ("vet", "train veto"): Story(VERDICTS["vetoed"].title, RARELY, OWN_VETO, options={"train_only": True}),
    ("eval", "passed"): Story("Scored only: no gate was checked", MOSTLY, None, options={"split": "all"}),
    ("eval", "failed"): Story("Failed: do not ship", OWN_VETO, None),
    ("eval", "errors"): Story("Not evaluated in full: do not ship yet", right_if(lambda n: n != 3, Raw(400)), None),
}


def play(project, command, story):
    """Runs the story in the current folder, and returns its result."""

    def script(request):
        if "<verdict>" in request["messages"][0]["content"]:
            return form(verdict="fail" if REFUSAL in request.question else "pass")
        return (story.new if "nothing else" in request.prompt else story.old)(request)

    project.server.script = script
    project.write("prompt.md", PROMPT)
    for name, numbers in (("train", range(20)), ("holdout", range(100, 120)), ("fresh", range(200, 206))):
        project.write(f"{name}.jsonl", tickets(numbers, tier=lambda n: "gold" if n % 2 else "free"))
    models = {"main": project.model("main", price={"input": 2, "output": 8})}
    project.configure(
        name="router", models=models, metrics=METRICS, cases=project.settings["cases"] | {"slices": "tier"}
    )
    project.configure(**story.settings)
    project.variants(EDIT)
    if command == "eval":
        return promptvet.evaluate("experiment.yaml", **story.options)
    if command == "vet":
        return promptvet.vet("experiment.yaml", **{"prompts": "variant0.md"} | story.options)
    result = promptvet.optimize("experiment.yaml", **story.options)
    return promptvet.confirm(cases="fresh.jsonl") if command == "confirm" else result


def hostile_run(project):
    """Every name, prompt and answer holds markup."""
    project.server.script = lambda request: (MOSTLY if "MAGIC" in request.prompt else RARELY)(request).replace(
        "unsure", HOSTILE
    )
    for name, numbers in (("train", range(20)), ("holdout", range(100, 120))):
        project.write(f"{name}.jsonl", tickets(numbers, tier=lambda n: HOSTILE))
    models = {HOSTILE[:30] + "$x^$": project.model("main")}
    project.configure(name=HOSTILE, model=next(iter(models)), models=models, metrics={HOSTILE: {"type": "equals"}})
    project.configure(cases=project.settings["cases"] | {"slices": "tier"})
    project.variants(f"MAGIC\n\n{HOSTILE}")
    return promptvet.optimize("experiment.yaml")


def rows_in(page):
    """The tags of each listed case, by its id."""
    return {name: set(tags.split()) for name, tags in re.findall('data-id="(.*?)" data-tags="(.*?)"', page)}


def text_of(page):
    return html.unescape(re.sub("<.*?>", "", page))


def written(name="report.html", lang="en", reveal=False):
    return Path(promptvet.report(out=name, lang=lang, reveal=reveal)).read_text("utf-8")
