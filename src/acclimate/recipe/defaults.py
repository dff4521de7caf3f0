"""Values for the keys a recipe leaves unset, from properties of the data and the device."""

from typing import Any, TypeVar

import numpy as np
import torch

from acclimate import distributed
from acclimate.augment.views import Views
from acclimate.data.profile import SMALL_SIDE, ImageProfile, Profile
from acclimate.errors import AcclimateError
from acclimate.features.logistic import LogisticConfig
from acclimate.methods.adversarial import AdversarialConfig
from acclimate.methods.base import Stage, Training
from acclimate.methods.erm import ERMConfig
from acclimate.methods.fixmatch import FixMatchConfig
from acclimate.methods.swav import SwAVConfig
from acclimate.models import backbones
from acclimate.models.model import Model
from acclimate.progress import warn
from acclimate.recipe.auto import choose_embedding
from acclimate.recipe.cost import Speed
from acclimate.recipe.schema import Recipe
from acclimate.settings import Settings

CHARACTER_SIDE = 28
"""Enough for one character, and a quarter cheaper than 32."""

S = TypeVar("S", bound=Settings)


def filled(settings: S, **defaults: Any) -> S:
    unset = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.model_copy(update=unset)


def _views(views: Views, images: ImageProfile) -> Views:
    # If the source has no colour, colour cannot be what tells the classes apart.
    recolour = images.source_is_grey and (images.polarity_differs or not images.target_is_grey)
    views = filled(views, flip=not images.handed, recolour=recolour)
    if images.handed or not views.flip:
        # Characters lose their identity in a tight crop, but vary in size and stroke.
        return filled(
            views,
            zoom=1.5,
            levels=0.5,
            magnitude=0.5,
            tones=0.15,
            scratch=0.4,
            crop_area=0.6,
            shift=0.08,
            cutout=0.3,
        )
    small = images.side <= SMALL_SIDE
    crop_area = 0.3 if small else 0.14
    return filled(
        views,
        zoom=1.0,
        levels=0.0,
        magnitude=1.0,
        tones=1.0,
        scratch=0.0,
        crop_area=crop_area,
        shift=0.125,
        cutout=0.5,
    )


def _table_model(recipe: Recipe, trains: bool) -> Recipe:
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


def _image_model(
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


def _learning_rate(recipe: Recipe, stage: Training) -> float:
    if stage.optimizer == "lars":
        return 0.6 * stage.batch / 256
    gentle = recipe.pretrained and not stage.freeze_encoder
    if stage.optimizer == "sgd":
        return (0.001 if gentle else 0.03) * stage.batch / 64
    if gentle:
        if recipe.backbone in (*backbones.IMAGE_BUILT_INS, *backbones.TABLE_BUILT_INS):
            return 2e-3
        convolutional = "net" in str(recipe.backbone).rpartition("/")[2]
        return 2e-4 if convolutional else 1e-5
    return 1e-2 if recipe.backbone == "small-cnn" or stage.freeze_encoder else 3e-3


def _stage(stage: Stage, recipe: Recipe, profile: Profile, device: torch.device) -> Stage:
    if not isinstance(stage, Training):
        return stage
    roomy, size = device.type == "cuda", recipe.image_size or 0
    batch = 64 if stage.fits_classes else 96
    if isinstance(stage, FixMatchConfig):
        batch, stage = 32, filled(stage, unlabelled_ratio=7 if roomy else 3)
    if roomy:
        batch *= 2
    elif size > 64:
        batch //= 2
    ranks = distributed.world_size()
    stage = filled(stage, batch_size=ranks * (batch if roomy else max(2, -(-batch // ranks))))
    if isinstance(stage, SwAVConfig):
        prototypes = min(3000, max(30, 10 * profile.classes))
        stage = filled(
            stage, prototypes=prototypes, local_crops=6 if size >= 64 else 2 * (size >= 32)
        )
    if isinstance(stage, AdversarialConfig):
        if not size:
            raise AcclimateError("Adversarial training works on pixels, so it needs images.")
        # The paper's l2 radius of 1 at 224 px, and near the customary 0.5 at 32 px.
        stage = filled(
            stage, epsilon=round((size / 224) ** 0.5, 2) if stage.norm == "l2" else 2 / 255
        )
    decay = {"adamw": 0.05, "sgd": 5e-4, "lars": 1e-6}[stage.optimizer]
    return filled(stage, learning_rate=_learning_rate(recipe, stage), weight_decay=decay)


def _baseline(recipe: Recipe) -> tuple[Stage, ...]:
    """Source-only training with the same care as the recipe's own last stage."""
    if recipe.baseline or not recipe.reads_target:
        return recipe.baseline
    first, last = recipe.stages[0], recipe.stages[-1]
    if isinstance(first, ERMConfig) and not first.reads_target:
        return (first,)  # A teacher is the source-only model already, and is trained only once.
    if not isinstance(last, Training):
        return (LogisticConfig(method="logistic", name="baseline"),)
    shared = {key: getattr(last, key) for key in Training.model_fields}
    shared |= {"method": "erm", "name": "baseline", "target_norm": False}
    shared["freeze_encoder"] = last.freeze_encoder and bool(recipe.pretrained)
    view = {"view": last.view} if hasattr(last, "view") else {}
    return (ERMConfig(**shared, **view),)


def fill_defaults(
    recipe: Recipe, profile: Profile, speed: Speed, seconds: float, start: Model | None = None
) -> tuple[Recipe, list[str]]:
    """Everything but the stages' lengths, with notes on any compromise."""
    trains = any(isinstance(stage, Training) for stage in recipe.stages)
    notes: list[str] = []
    if profile.images and trains:
        recipe = recipe.model_copy(update={"views": _views(recipe.views, profile.images)})
    if start:
        size = start.layout.shape[0] if start.takes_images else None
        recipe = filled(recipe, backbone=start.architecture.name, pretrained=True, image_size=size)
    elif profile.images:
        recipe, notes = _image_model(recipe, profile, speed, seconds)
    else:
        recipe = _table_model(recipe, trains)
    # Solvers cross-validate instead, and small sources need every label.
    recipe = filled(recipe, validation=0.05 if trains else 0.0)
    stages, baseline = (
        tuple(_stage(stage, recipe, profile, speed.device) for stage in part)
        for part in (recipe.stages, _baseline(recipe))
    )
    return recipe.model_copy(update={"stages": stages, "baseline": baseline}), notes
