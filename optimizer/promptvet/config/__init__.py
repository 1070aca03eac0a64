"""What the user wrote: the experiment, its prompts and their templates.

Start at `loading`. It checks an experiment's keys against the models in `settings`, and reads its `prompts`.
"""
