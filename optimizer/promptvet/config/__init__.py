"""Reads and validates what the user wrote: the experiment file, its prompts and their templates.

Start at `loading`, which checks an experiment's keys against the models in `settings`, and reads its prompt files.
"""
