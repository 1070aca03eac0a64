"""A run as one HTML file that needs no network, or as short Markdown for a pull request.

`page.py` fills the templates with what the other files prepare. A report usually compares two versions: the baseline,
which the user started with, and the winner, which is the best of the trials that the run scored. A veto is a metric
that no answer may fail, a violation is such a failure, and a slice is the cases that share one value of a field.
"""
