"""The native strategy's ways to make candidates. Each has `propose(context, count)`, which gives at most `count`."""
