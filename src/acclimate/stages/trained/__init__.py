"""Stages that run on the training loop, one file for each method."""
