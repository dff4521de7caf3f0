"""A run's model behind HTTP, and the watch on what it is asked."""
