import sys

from support import ROOT

# The benchmarks are not installed: they are imported from the repository's root, where their command is run.
sys.path.append(str(ROOT))
