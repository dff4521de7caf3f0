"""The steps of a recipe: trained on the one loop, or solved."""
