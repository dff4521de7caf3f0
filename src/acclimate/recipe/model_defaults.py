"""The backbone and input size for a recipe that leaves them unset."""

import numpy as np

from acclimate.data.profile import SMALL_SIDE, Profile
from acclimate.errors import AcclimateError
from acclimate.models import backbones
from acclimate.recipe.auto import choose_embedding
from acclimate.recipe.cost import Speed
from acclimate.recipe.schema import Recipe
from acclimate.runtime.progress import warn
from acclimate.runtime.settings import filled
from acclimate.stages.base import Training

CHARACTER_SIDE = 28
"""Enough for one character, and a quarter cheaper than 32."""


def table_model(recipe: Recipe, trains: bool) -> Recipe:
    if recipe.backbone not in (None, *backbones.TABLE_BUILT_INS):
        raise AcclimateError(
            f"The backbone {recipe.backbone!r} takes images. Tables use 'mlp' or 'none'."
        )
    if recipe.image_size:
        raise AcclimateError("--image-size does not apply to tables.")
    recipe = filled(recipe, backbone="mlp" if trains else "none").model_copy(
        update={"pretrained": False}
    )
    return filled(recipe, width=128, depth=2) if recipe.backbone == "mlp" else recipe


def image_model(
    recipe: Recipe, profile: Profile, speed: Speed, seconds: float
) -> tuple[Recipe, list[str]]:
    images = profile.images
    assert images
    if recipe.backbone in backbones.TABLE_BUILT_INS:
        raise AcclimateError(f"The backbone {recipe.backbone!r} takes tables, not images.")
    has_weights = bool(recipe.backbone and backbones.describe(recipe.backbone).has_weights)
    recipe = filled(recipe, pretrained=has_weights)
    if recipe.pretrained and recipe.backbone and not has_weights:
        warn(f"{recipe.backbone} has no pretrained weights, so it starts from random ones.")
        recipe = recipe.model_copy(update={"pretrained": False})
    if recipe.pretrained:
        if recipe.backbone and recipe.image_size:
            return filled(recipe, channels=3, small_stem=False), []
        # Training costs many passes over the images, where embedding costs one.
        trains = any(isinstance(stage, Training) for stage in recipe.stages)
        choice = choose_embedding(
            profile, recipe.backbone, recipe.image_size, speed, seconds / (10 if trains else 1)
        )
        recipe = filled(recipe, backbone=choice.backbone, image_size=choice.image_size, channels=3)
        if trains:
            return filled(recipe, small_stem=False), []
        return filled(recipe, small_stem=False, source_limit=choice.source_limit), choice.reasons

    on_cpu = speed.device.type == "cpu"
    largest = (48 if seconds < 3600 else 96) if on_cpu else (128 if seconds < 7200 else 224)
    if images.handed and images.side <= 32:
        largest = CHARACTER_SIDE
    recipe = filled(
        recipe,
        image_size=int(np.clip(round(images.side / 4) * 4, 16, largest)),
        channels=1 if images.source_is_grey and images.target_is_grey else 3,
        backbone="small-cnn" if on_cpu or images.side <= SMALL_SIDE else "resnetblur18",
    )
    assert recipe.backbone and recipe.image_size
    if recipe.backbone == "small-cnn":
        width = (16 if seconds < 1200 else 32) if on_cpu else 64
        shape_only = bool(images.handed or recipe.views.recolour)
        return filled(recipe, width=width, depth=2, even_contrast=shape_only), []
    plain_resnet = (
        recipe.backbone.partition(".")[0].removeprefix("resnet").removeprefix("blur").isdigit()
    )
    return filled(recipe, small_stem=plain_resnet and recipe.image_size <= SMALL_SIDE), []
