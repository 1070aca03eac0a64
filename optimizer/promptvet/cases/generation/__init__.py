"""Has an LLM, called the generator, write new test cases for `cases generate`. They are drafts until approved.

`documents` reads `--docs`, `brief` gathers what the generator is told, `plan` asks it what to test, `writing` builds
the request for one batch of drafts, and `drafting` runs the batches and has each expected answer checked.
"""
