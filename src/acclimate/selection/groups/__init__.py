"""Validation on the source's own sites, subjects or periods, each of which is a real shift."""
