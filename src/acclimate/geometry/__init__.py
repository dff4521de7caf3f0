"""Neighbours, class shares and common spaces, as pure functions."""
