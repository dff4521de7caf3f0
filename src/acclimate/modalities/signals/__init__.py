"""What sound and series share: both are channels sampled over time, of any length."""
