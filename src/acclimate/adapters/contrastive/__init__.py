"""Contrastive learning and then self-training, on the features of a frozen encoder."""
