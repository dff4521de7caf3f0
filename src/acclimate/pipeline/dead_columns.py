"""Moved to `store.feed`."""

from acclimate.store.feed import doubted_estimate, doubted_word, with_faults

__all__ = ["doubted_estimate", "doubted_word", "with_faults"]
