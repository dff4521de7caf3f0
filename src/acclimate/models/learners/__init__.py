"""Fitting a head to fixed features."""
