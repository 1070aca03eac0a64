# A mistake in a command's arguments.
calibrate_choice: 'calibrate: give either `--labels F [--improve]`, or `--sample N` with `--out F`.'
report_format: '--out: {path} is neither a page nor Markdown. End its name in .html or .md.'
reveal_sealed: '--reveal: the cases of run {run} are sealed. Set {variable} to their key.'
check_with_update: '--check: writes nothing, so it updates no experiment. Give one of the two.'
check_with_branch: '--check: writes nothing, so it makes no branch. Give one of the two.'
encoding_without_labels: '--encoding: is for a label file that exists. Name it in `--labels`, or leave the option out.'
negative_days: '--older-than: give a number of days, 0 or more.'
init_choice: 'init: give `--example`, or `--prompt` with any `--cases`, `--model` and `--base-url`.'
unknown_example: '--example: there is no example "{name}". {advice}'
unknown_veto: '--accept-veto: there is no veto "{name}". {advice}'
reveal_cannot_record: '{path}: no such file, so --reveal cannot record which cases it shows. Restore it, or leave out --reveal.'
see_help: "{problem}\nSee `promptvet --help`."
