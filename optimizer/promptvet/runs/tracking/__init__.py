"""Copies runs from the journal, which is promptvet's own database of runs, to MLflow, and opens the MLflow UI."""
