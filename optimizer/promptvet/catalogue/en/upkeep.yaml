running: 'Run {run} is still going, so nothing was removed. Try again when it ends.'
