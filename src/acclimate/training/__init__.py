"""Recipes and their stages, and the one loop that trains a network."""
