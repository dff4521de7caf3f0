"""Augmentation as batched tensor operations, with a separate random draw per item."""
