"""The model that passes between stages: preprocessing, encoder, head and class names."""
