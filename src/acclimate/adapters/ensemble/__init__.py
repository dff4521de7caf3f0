"""The self-training ensemble."""
