"""Classes as labels: metrics, thresholds and triage."""
