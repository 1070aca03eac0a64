"""The experiment's `simulated_user`."""

from pydantic import PositiveInt, field_validator

from promptvet.experiment.fields import Section, Text


class SimulatedUserSettings(Section, frozen=True):
    """`goal` names a field of the case. `max_turns` counts the agent's replies."""

    model: Text | None = None
    goal: Text = "user_goal"
    max_turns: PositiveInt = 12
    stop: Text = "###DONE###"

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: str) -> str:
        if not stop.strip():
            raise ValueError('is blank. Write a mark that no user would type, such as "###DONE###"')
        return stop.strip()
