"""Trying and judging the models of a number, without target labels."""
