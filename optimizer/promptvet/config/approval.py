"""Says which cases wait for a person's approval before they may appear in a prompt.

A case from a production log can hold a name or an address, which no masking finds reliably. The search must know this
rule too, and it may not import `cases`.
"""

from promptvet_metrics import Case
from promptvet_metrics.records import is_empty, normal

STATUS_FIELD = "promptvet_status"
"""Whether the case is a draft, approved or rejected. A case without it is an ordinary one."""
IMPORTED_FIELD = "promptvet_imported"
"""The format of the log or trace that the case came from, such as "chat"."""
APPROVED = "approved"


def awaits_approval(case: Case) -> bool:
    """Returns whether the case came from a log, and nobody has approved it. It is scored like any other."""
    is_imported = not is_empty(case.fields.get(IMPORTED_FIELD))
    return is_imported and normal(case.fields.get(STATUS_FIELD), ignore_case=True) != APPROVED
