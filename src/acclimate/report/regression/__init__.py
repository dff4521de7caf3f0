"""What the terminal and the report say and draw where the label is a number."""
