"""Runs promptvet with one part of its search taken out: `ablations.py no-history optimize experiment.yaml`."""

import re
import sys
from unittest.mock import patch

from promptvet.cli import main
from promptvet.search.proposers.briefing import CaseEvidence

WHOLE = "whole"
PASSING_CASE = re.compile(r"<case \d+ passes>.*?</case>\n?", re.DOTALL)


class FailuresOnly(CaseEvidence):
    def groups(self, most, random):
        return [PASSING_CASE.sub("", each).strip() for each in super().groups(most, random)]


ABLATIONS = {
    WHOLE: {},
    "no-passing-cases": {"promptvet.search.proposers.rewriting.Evidence": FailuresOnly},
    "no-history": {"promptvet.search.proposers.rewriting.history": lambda *_: ""},
    "no-second-chance": {"promptvet.search.strategies.native.SECOND_CHANCE_CALLS": 0},
}

if __name__ == "__main__":
    for name, replacement in ABLATIONS[sys.argv.pop(1)].items():
        patch(name, replacement).start()
    main()
