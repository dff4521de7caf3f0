"""These names are now in `labels.py`."""

from acclimate.data.labels import (
    ClassDescriptions,
    check_descriptions,
    class_texts,
    read_descriptions,
)

__all__ = ["ClassDescriptions", "check_descriptions", "class_texts", "read_descriptions"]
