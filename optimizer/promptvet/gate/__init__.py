"""What fails `eval` in CI."""
