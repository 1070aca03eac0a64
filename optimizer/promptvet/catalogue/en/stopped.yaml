# Why a run ended with no verdict.
side_held_out: 'held-out'
side_train: 'train'
ended: 'The run has ended.'
too_few_threads: 'This machine could start only {started} of {threads} threads. Lower `run.concurrency`.'
held_out_error: 'The run stopped with an error on a held-out case, whose text is not shown. To see the cause, run `promptvet eval --no-cache` on train.'
quotes_every_case: 'No verdict: the change ({files}) quotes every case. Have git ignore any copy of them.'
seen_every_case: 'No verdict: the search or the winner''s prompt has seen every case. Give it fresh ones.'
no_longer_answers: 'No verdict: the winner answered in an earlier run, but does not now ({error}).'
baseline_errors: 'No verdict: the baseline has errors on {errors} of {cases} {side} cases. Case {case}: {error}'
outage: 'No verdict: an outage left {count} held-out calls unanswered ({error}).'
outage_began: 'No verdict: an outage began during the confirmation ({cause}).'
resume: "{error}\nEvery answered call is kept: go on with `{command}`."
no_candidate: 'No verdict: the budget ran out before any candidate was scored. Raise it in `budget`.'
