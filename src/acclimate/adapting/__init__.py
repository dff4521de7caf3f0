"""From inputs to a finished run."""
