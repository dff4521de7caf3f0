"""Did adapting help? Estimates without target labels, and audits with a few."""
