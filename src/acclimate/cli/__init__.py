"""The command: it parses and prints, and imports the rest only when it runs."""
