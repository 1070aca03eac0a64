"""Signs that the user's agent ignores the candidate that it is sent."""

from collections.abc import Iterator, Sequence

from promptvet.config.settings import Settings
from promptvet.evaluation.records import Evaluation
from promptvet.notices import Notice


def signs_of_ignoring(settings: Settings, evaluations: Sequence[Evaluation]) -> Iterator[Notice]:
    """The first evaluation is the baseline's."""
    baseline, *others = evaluations
    if not settings.agent.is_own or not others:
        return
    pairs = [(baseline.outcomes[case], new) for each in others for case, new in each.outcomes.items()]
    if all(
        [(t.output, t.replies, t.data) for t in old.transcripts]
        == [(t.output, t.replies, t.data) for t in new.transcripts]
        for old, new in pairs
    ):
        yield Notice("verdict.prompt_ignored")
    models = {each.candidate.model for each in evaluations}
    if len(models) > 1 and not any(transcript.model for each in evaluations for transcript in each.transcripts):
        yield Notice("verdict.model_ignored")
