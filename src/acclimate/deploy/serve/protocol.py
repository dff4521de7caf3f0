"""Moved to `acclimate.deploy.requests`."""

from acclimate.deploy.requests import CSV, JSON, Body

Body.of_files = classmethod(lambda cls, files: cls.of(list(files)))  # type: ignore[attr-defined]
__all__ = ["CSV", "JSON", "Body"]
