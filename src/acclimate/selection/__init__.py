"""Validating the candidates, estimating accuracy, and deciding which model is delivered."""
