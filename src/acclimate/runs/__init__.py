"""A run's folder, its typed summary, and the files that it is made of."""
