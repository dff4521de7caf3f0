"""The ways to adapt a model of a number, one a file."""
