"""Measuring a run with a few labels, and learning from them."""
