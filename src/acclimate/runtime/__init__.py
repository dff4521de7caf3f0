"""Ranks, seeds, progress and settings."""
