"""Regression: a label is a number."""
