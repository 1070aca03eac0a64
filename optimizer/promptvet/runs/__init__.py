"""A run from start to end: the checks before it, the pipeline, its budget, the journal and MLflow."""
