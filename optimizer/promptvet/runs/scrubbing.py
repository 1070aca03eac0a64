"""Takes the text of newly sealed cases out of what earlier runs have stored, in the journal and in MLflow."""

from collections.abc import Sequence

from promptvet.cases.identity import CaseIdentity
from promptvet.config.keys import Cipher
from promptvet_metrics import Case


def scrub_held_out(cases: Sequence[Case], identity: CaseIdentity, cipher: Cipher) -> None:
    """Encrypts or removes all that any run has stored of the cases. It is safe to repeat, as after a kill.

    Raises InputError, and changes nothing, while a run is in progress.
    """
    raise NotImplementedError
