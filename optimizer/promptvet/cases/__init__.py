"""Cases: their files, their split into train and held out, the lock that keeps it, and importing and drafting them."""
