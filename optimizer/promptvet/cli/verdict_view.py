"""What `optimize`, `vet` and `confirm` print."""

from rich.text import Text

from promptvet.cli import search_view, summary_view, vet_view
from promptvet.cli.language import retold, tell
from promptvet.cli.wording import Lines, changes, gain_line, headword, plain, shares, spending, warnings
from promptvet.prompts.content import diff
from promptvet.results import OptimizeResult, changed_settings
from promptvet.results.doubts import is_in_doubt
from promptvet.results.next_step import next_step
from promptvet.results.vetting import VetResult

COLOURS = {"confirmed": "green", "vetoed": "red", "regressed": "red"}


def verdict(result: OptimizeResult) -> Lines:
    baseline, winner = result.baseline, result.winner
    is_doubted = result.verdict == "confirmed" and is_in_doubt(result.warnings)
    word = headword(result.verdict, "yellow" if is_doubted else COLOURS.get(result.verdict, "yellow"))
    yield Text.assemble(word, plain(retold(result.reasons[0])))
    if gain := result.gain:
        yield gain_line(gain, result.claim == "no_worse")
    yield from map(retold, result.reasons[1:])
    yield from warnings(each for each in result.warnings if each not in result.reasons)
    if isinstance(result, VetResult):
        yield from vet_view.challengers(result.challengers)
    if winner and winner.holdout and baseline.holdout:
        yield summary_view.scores(
            {
                tell("heading.train_before"): baseline.train,
                tell("heading.train_after"): winner.train,
                tell("heading.holdout_before"): baseline.holdout,
                tell("heading.holdout_after"): winner.holdout,
            }
        )
        yield from summary_view.confusion(winner.holdout)
        yield from summary_view.flaky(winner.holdout)
        yield from changes(changed_settings(baseline, winner), diff(baseline.prompts, winner.prompts))
        yield from search_view.learned(result.learned)
        yield from search_view.pieces(result.pieces)
    else:
        heading = "heading.baseline" if isinstance(result, VetResult) else "phrase.split_train"
        yield summary_view.scores({tell(heading): baseline.train})
    yield from search_view.suspects(result.suspects)
    yield from search_view.front(result.front)
    yield "\n" + tell("terminal.run_of_trials", run=result.run, trials=result.trials, spent=spending(result.spent))
    yield from shares(result.spent)
    if result.winner_trial is not None:
        yield tell("terminal.winner_trial", trial=result.winner_trial)
    yield plain(tell("next.line", step=next_step(result)), "bold")
    yield tell("terminal.hand_over")
