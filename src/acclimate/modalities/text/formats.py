"""The former home of `texts_of`."""

from acclimate.modalities.text.reader import texts_of

__all__ = ["texts_of"]
