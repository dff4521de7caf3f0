"""Experiments made of several runs: the demo, comparisons and the papers' benchmarks."""
