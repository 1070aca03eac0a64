"""Everything that calls a model.

Start at `gateway`, which caches, budgets and retries each call. `routing` picks the back end that sends the call:
`server` (HTTP), `command` (a user's program) or `local` (in this process). `backend` defines their interfaces.
`secrets` masks the keys of the environment in what is stored, and `credentials` finds any key or password in a text.
"""
