wrote: 'Wrote {path}'
warning: 'Warning: {text}'
