"""Signs that the user's agent ignores the candidate that it is sent."""

from collections.abc import Iterator, Sequence

from promptvet.evaluation.outcome import Evaluation
from promptvet.experiment.schema import Experiment


def signs_of_ignoring(settings: Experiment, evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """The first evaluation is the baseline's."""
    baseline, *others = evaluations
    if not settings.agent.is_own or not others:
        return
    pairs = [(baseline.outcomes[case], new) for each in others for case, new in each.outcomes.items()]
    if all(
        [(t.output, t.data) for t in old.transcripts] == [(t.output, t.data) for t in new.transcripts]
        for old, new in pairs
    ):
        yield "No candidate changed any output, so the agent may be ignoring the request. Have it use `prompts`."
    models = {each.candidate.model for each in evaluations}
    if len(models) > 1 and not any(transcript.model for each in evaluations for transcript in each.transcripts):
        yield (
            "Models were searched, and the agent never named the one that it used, so it may be ignoring the "
            "request's `model`. Have it return `model` in its reply."
        )
