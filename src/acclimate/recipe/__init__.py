"""Recipes: ordered stages, and the choices that fill in what a recipe leaves open."""
