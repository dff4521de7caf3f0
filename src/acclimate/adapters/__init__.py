"""The ways to adapt on fixed features, one file each."""
