# Why a case could not be scored.
metric: 'metric "{name}" failed on case {case}: {cause}'
no_weight: 'no metric with a weight applies to case {case}'
judge_cut_short: 'judge "{model}" was cut short twice. Raise `max_tokens` in its `params`'
judge_unreadable: 'judge "{model}" twice gave no valid verdict; its last reply was "{reply}"'
attachment_changed: 'the attachment {path} has been changed, damaged or removed since its case was read'
arguments: 'the function must take two arguments, the case and the transcript. Wrap it in a lambda that does'
