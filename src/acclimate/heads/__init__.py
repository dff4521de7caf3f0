"""Fitted functions from features to scores, as plain arrays."""
