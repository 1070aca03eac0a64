# A gate that names something unknown, or that could not fail.
unscored: '{place}: is scored on no case of this run, so it could not fail. Add or select such cases, or remove the limit.'
cannot_fail: '{place}: could not fail, even if every case scored 0. {why}.'
needs_baseline: '`max_drop` and `no_new_failures` need `--baseline`. Give it, or add a limit such as `min_score`'
limits_are_zero: 'No figure can be below 0. Raise the limits, or remove them'
baseline_is_zero: 'Every case scores 0 in the baseline too. Save the scores of a prompt that works, or set `gate.min_score`'
only_noise: 'On {groups} independent cases or groups, no drop from {score:.3f} is more than noise. Set `gate.max_drop` to less than that score, or add cases'
unknown_metric: '{place}: there is no such metric. {advice}'
not_a_slice: '{place}: is no slice. Add it to `cases.slices`.'
