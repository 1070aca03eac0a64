"""The task of DSPy's GEPA tutorial, on hosted models. It needs OPENAI_API_KEY, and resumes if it is run again."""

from experiments.benchmarks.harness.commands import optimize_or_resume, print_gains
from experiments.benchmarks.harness.files import add_data_argument, add_work_option
from experiments.benchmarks.tasks import facility, write_experiment

# GPT-4.1-nano's scores, with GPT-5 proposing.
TUTORIAL_BEFORE = 0.754
TUTORIAL_AFTER = 0.870
TUTORIAL_CALLS = 1640
# The tutorial's train and validation cases together, after its shuffle. The other 68 are its test.
TRAIN_CASES = 132


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--model", default="openai/gpt-4.1-nano")
    parser.add_argument("--proposer", default="openai/gpt-5")
    parser.add_argument("--strategy", default="native")
    parser.add_argument("--calls", type=int, default=TUTORIAL_CALLS, help="for the search; the test is not counted")
    add_work_option(parser)


def run(options):
    """Prints the gain beside the tutorial's."""
    cases = facility(options.data, seed=0, train_cases=TRAIN_CASES)
    name = f"facility-{options.model}-{options.proposer}-{options.strategy}-{options.calls}"
    folder = options.work / name.replace("/", "-")
    write_experiment(
        "facility",
        folder,
        cases,
        model=options.model,
        proposer=options.proposer,
        search={"strategy": options.strategy},
        budget={"calls": options.calls + 2 * len(cases.test)},
    )
    print_gains({0: optimize_or_resume(folder, seed=0)})
    print(f"DSPy's tutorial reports {TUTORIAL_BEFORE:.3f} before and {TUTORIAL_AFTER:.3f} after.")
