"""Run folders, and the files and caches that are kept on disk."""
