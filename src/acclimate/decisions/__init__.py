"""From probabilities to decisions: metrics, thresholds, triage and unknown classes."""
