"""The user's scikit-learn estimator, as the model to beat."""
