"""Checking later batches against a finished run."""
