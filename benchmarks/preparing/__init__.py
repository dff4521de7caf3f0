"""Making the benchmarks' data folder from the sets' original files."""
