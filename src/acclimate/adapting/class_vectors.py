"""Placing the classes among an encoder's features, by their names or descriptions."""

import numpy as np

from acclimate.data.class_descriptions import class_texts
from acclimate.modalities.registry import modality_of
from acclimate.models.model import Model
from acclimate.recipe.schema import Recipe
from acclimate.runtime.progress import warn


def _unused(recipe: Recipe, reason: str) -> dict[str, np.ndarray]:
    if recipe.class_descriptions:
        warn(f"The class descriptions are not used, since {reason}.")
    return {}


def class_vectors(model: Model, recipe: Recipe) -> dict[str, np.ndarray]:
    """For `Encoder.class_vectors`. Every rank must call it."""
    if recipe.class_names is False or not model.classes:
        return {}
    if recipe.trains:
        return _unused(recipe, "training changes the encoder. Use --recipe frozen")
    if (texts := class_texts(model.classes, recipe.class_descriptions or {})) is None:
        return _unused(recipe, "some classes still have only a code. Describe every class")
    encoder, vectors = model.encoder, None
    if encoder.is_pretrained:
        vectors = modality_of(model.layout.kind).embed_texts(encoder, texts)
    if vectors is None:
        return _unused(recipe, "that takes a sentence encoder, or an image-text one like SigLIP")
    return dict(zip(model.classes, vectors, strict=True))
