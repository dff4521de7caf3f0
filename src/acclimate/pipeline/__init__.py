"""Running a resolved recipe, and writing what comes of it."""
