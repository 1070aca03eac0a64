# What errors of any subject are built from.
at: '{place}: {problem}'
sentence_at: '{place}: {problem}.'
lines: "{lines:\n}"
more: '… and {count} more.'
did_you_mean: 'Did you mean "{name}"?'
choices: 'The {what} are: {names}.'
none: 'none'
either: '{names: or }'
all: '{names: and }'
no_case_has: '{place}: no case has "{name}". {advice}'
sentence: '{problem}.'
