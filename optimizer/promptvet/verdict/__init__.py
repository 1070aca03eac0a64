"""The held-out protocol: which cases count, how looks are counted, and how the verdict is decided."""
