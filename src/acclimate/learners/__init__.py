"""Fitting heads to labelled features."""
