"""Everything that calls a model.

Start at `gateway`, which caches, budgets and retries each call. `routing` picks the back end that sends the call:
`server` (HTTP), `command` (a user's program) or `local` (in this process). `backend` defines their interfaces.
`secrets` masks keys in what is stored.
"""
