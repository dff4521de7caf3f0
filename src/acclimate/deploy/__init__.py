"""Using a finished run: predicting, evaluating, exporting and serving."""
