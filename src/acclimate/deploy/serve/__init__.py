"""The HTTP server that answers requests with a stored model."""
