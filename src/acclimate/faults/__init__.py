"""Telling a broken feed from a shift: columns that were emptied, stuck, respelled, and so on."""
