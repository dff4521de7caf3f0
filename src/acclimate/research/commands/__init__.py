"""The commands that run research code. They load nothing heavy until they are called."""
