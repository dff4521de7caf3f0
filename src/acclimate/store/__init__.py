"""A run's folder: its summary, labels and history, and the formats of earlier releases."""
