"""Stages that solve for a head, or for labels, on fixed features instead of taking steps."""
