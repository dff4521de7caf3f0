"""The ways to adapt on fixed features. `registry` lists them in order of preference."""
