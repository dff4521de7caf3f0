"""Time series: arrays of (items, channels, time), and long tables."""
