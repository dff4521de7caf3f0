"""The user's own scikit-learn estimator, as the source-only model."""
