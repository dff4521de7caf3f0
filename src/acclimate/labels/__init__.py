"""Sampling items to label, reading their labels, and measuring and learning from them."""
