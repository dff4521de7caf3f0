"""Using a model: predictions, triage and scores."""
