"""Learning a number."""
