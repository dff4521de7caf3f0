"""Writing a model in formats that other programs can run."""
