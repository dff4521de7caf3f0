"""The stages that train a network, one file each."""
