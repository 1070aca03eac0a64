"""Two changes of model on SNIPS intents: a search for a cheaper one, and a migration from saved scores."""

import json
import os
import subprocess
import sys
from pathlib import Path

from common import arguments
from tasks import draw, write_experiment

TASK = "snips-intents"
# A million tokens cost a dollar for each billion parameters.
PRICES = {"1.7B": 1.7, "135M": 0.135}
MODELS = {
    size: {"name": f"local/HuggingFaceTB/SmolLM2-{size}-Instruct", "price": {"input": price, "output": price}}
    for size, price in PRICES.items()
}


def promptvet(folder: Path, step: str, command: str, *options: str) -> dict:
    """A step that has ended is not run again."""
    if not (saved := folder / f"{step}.json").exists():
        done = subprocess.run(
            [sys.executable, "-m", "promptvet", command, "experiment.yaml", "--json", *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            env=os.environ | {"PROMPTVET_HOME": ".promptvet"},
        )
        if done.returncode > 1:
            sys.exit(done.returncode)
        saved.write_bytes(done.stdout)
    return json.loads(saved.read_bytes())


def cheaper(folder: Path, cases: tuple[list[dict], list[dict]]) -> dict:
    search = {"goal": "cost", "models": ["135M"]}
    write_experiment(TASK, folder, cases, models=MODELS, model="1.7B", search=search, budget={"calls": 1000})
    return promptvet(folder, "search", "optimize")


def migration(folder: Path, cases: tuple[list[dict], list[dict]]) -> dict:
    write_experiment(TASK, folder, cases, models=MODELS, model="1.7B")
    promptvet(folder, "old", "eval", "--split", "all", "--save-baseline", "saved-scores.json")
    write_experiment(TASK, folder, cases, models={"135M": MODELS["135M"]}, model="135M", budget={"calls": 800})
    flags = "--baseline", "saved-scores.json", "--no-worse"
    (as_it_is,) = promptvet(folder, "try", "vet", *flags, "--train-only")["challengers"]
    print(f"With the old prompt, the new model's gain on train is {as_it_is['gain']['mean']:+.3f}.")
    return promptvet(folder, "repair", "optimize", *flags)


def report(result: dict) -> None:
    print(result["verdict"], *result["reasons"], sep="\n")
    if winner := result["winner"]:
        scores = " to ".join(f"{result[side]['holdout']['score']:.3f}" for side in ("baseline", "winner"))
        print(f"{winner['model']}: {scores} held out, with a lower bound of {result['gain']['low']:+.3f}")
    print("Calls:", ", ".join(f"{each['model']} {each['calls']}" for each in result["spent"]["shares"]), end="\n\n")


if __name__ == "__main__":
    options = arguments(__doc__, seeds=[0])
    for seed in options.seeds:
        report(migration(options.work / f"migration-{seed}", draw(TASK, options.data, seed + 1)))
        report(cheaper(options.work / f"cheaper-{seed}", draw(TASK, options.data, seed)))
