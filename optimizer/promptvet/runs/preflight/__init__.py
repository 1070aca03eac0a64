"""Every check and warning that comes before a run's first scored call."""
