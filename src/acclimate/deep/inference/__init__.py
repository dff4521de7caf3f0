"""Running a network over many items, through the cache and the fastest runtime."""
