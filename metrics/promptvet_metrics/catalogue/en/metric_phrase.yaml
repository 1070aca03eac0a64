# Parts of the metrics' reasons.
none: 'none'
checkpoint: '{name} ({reason})'
vote: '{model} gave {score:.3g}: {reason}'
rival_reference: 'the reference''s answer'
rival_baseline: 'the baseline''s answer'
calls_none: 'no tool'
