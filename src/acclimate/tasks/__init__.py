"""What a label is, and how a prediction is made and scored."""
