"""Tuning the last blocks of a pretrained encoder, on activations that are computed once."""
