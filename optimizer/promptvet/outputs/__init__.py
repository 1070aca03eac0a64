"""The ways that a result leaves promptvet: a report, the review page, an export and JUnit."""
