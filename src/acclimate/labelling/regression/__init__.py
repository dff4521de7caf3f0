"""Measuring and correcting a model of a number with the user's labels."""
