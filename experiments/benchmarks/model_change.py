"""Two changes of model on SNIPS intents: a migration from saved scores, and a search for a cheaper model."""

from experiments.benchmarks.harness.commands import run_once
from experiments.benchmarks.harness.files import add_data_argument, add_work_option
from experiments.benchmarks.tasks import draw, write_experiment

TASK = "snips-intents"
# A million tokens cost a dollar for each billion parameters.
PRICES = {"1.7B": 1.7, "135M": 0.135}
MODELS = {
    size: {"name": f"local/HuggingFaceTB/SmolLM2-{size}-Instruct", "price": {"input": price, "output": price}}
    for size, price in PRICES.items()
}


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    add_work_option(parser)


def run(options):
    """Prints the result of each change. Each has its own draw of cases."""
    for seed in options.seeds:
        _print_result(_migrate(options.work / f"migration-{seed}", draw(TASK, options.data, seed + 1)))
        _print_result(_search_for_cheaper(options.work / f"cheaper-{seed}", draw(TASK, options.data, seed)))


def _migrate(folder, cases):
    write_experiment(TASK, folder, cases, models=MODELS, model="1.7B")
    run_once(folder, "old", "eval", "--split", "all", "--save-baseline", "saved-scores.json")

    write_experiment(TASK, folder, cases, models={"135M": MODELS["135M"]}, model="135M", budget={"calls": 800})
    flags = "--baseline", "saved-scores.json", "--no-worse"
    (old_prompt,) = run_once(folder, "try", "vet", *flags, "--train-only")["challengers"]
    print(f"With the old prompt, the new model's gain on train is {old_prompt['gain']['mean']:+.3f}.")
    return run_once(folder, "repair", "optimize", *flags)


def _search_for_cheaper(folder, cases):
    search = {"goal": "cost", "models": ["135M"]}
    write_experiment(TASK, folder, cases, models=MODELS, model="1.7B", search=search, budget={"calls": 1000})
    return run_once(folder, "search", "optimize")


def _print_result(result):
    print(result["verdict"], *result["reasons"], sep="\n")
    if winner := result["winner"]:
        scores = " to ".join(f"{result[side]['holdout']['score']:.3f}" for side in ("baseline", "winner"))
        print(f"{winner['model']}: {scores} held out, with a lower bound of {result['gain']['low']:+.3f}")
    calls = ", ".join(f"{share['model']} {share['calls']}" for share in result["spent"]["shares"])
    print(f"Calls: {calls}\n")
