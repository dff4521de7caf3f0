"""A finished run's models, features and inputs, on disk and loaded."""
