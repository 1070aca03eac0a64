"""`goal: cost` on SNIPS intents, from the 1.7B model: with the bare instruction, and with an example of each label."""

import yaml
from common import arguments, balanced, optimize
from tasks import draw, write_experiment

TASK = "snips-intents"
# A million tokens cost a dollar for each billion parameters.
PRICES = {"1.7B": 1.7, "360M": 0.36, "135M": 0.135}
SETTINGS = {
    "models": {
        size: {"name": f"local/HuggingFaceTB/SmolLM2-{size}-Instruct", "price": {"input": price, "output": price}}
        for size, price in PRICES.items()
    },
    "model": "1.7B",
    "search": {"goal": "cost", "models": ["360M", "135M"]},
    "budget": {"calls": 1000},
}


def as_chat(instruction: str, examples: list[tuple[str, str]], text: str) -> list[dict]:
    turns = [turn for each in examples for turn in zip(("user", "assistant"), each, strict=True)]
    return [{"role": role, "content": content} for role, content in [("system", instruction), *turns, ("user", text)]]


def report(result: dict) -> list[str]:
    if not (winner := result["winner"]):
        return [result["verdict"], "–", "–", "–"]
    scores = " to ".join(f"{result[side]['holdout']['score']:.3f}" for side in ("baseline", "winner"))
    return [result["verdict"], winner["model"], scores, f"{result['gain']['low']:+.3f}"]


if __name__ == "__main__":
    options = arguments(__doc__, seeds=[0])
    print("| Seed | First prompt | Verdict | Model | Held out | Lower bound | Calls | Reasons |\n" + "|---" * 8 + "|")
    for seed in options.seeds:
        train, test = draw(TASK, options.data, seed)
        for start, shown in (("bare", []), ("examples", balanced(train, 1, seed))):
            folder = options.work / f"cheaper-{start}-{seed}"
            write_experiment(TASK, folder, ([row for row in train if row not in shown], test), **SETTINGS)
            (system,) = yaml.safe_load((prompt := folder / "prompt.yaml").read_text(encoding="utf-8"))
            messages = as_chat(system["content"], [(row["text"], row["label"]) for row in shown], "{{input}}")
            prompt.write_text(yaml.safe_dump(messages), encoding="utf-8")
            result = optimize(folder, seed)
            cells = [seed, start, *report(result), result["spent"]["calls"], " ".join(result["reasons"])]
            print(f"| {' | '.join(map(str, cells))} |")
