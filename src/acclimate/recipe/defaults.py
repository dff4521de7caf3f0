"""Values for the keys a recipe leaves unset, from properties of the data and the device."""

import torch

from acclimate.data.profile import SMALL_SIDE, ImageProfile, Profile
from acclimate.errors import AcclimateError
from acclimate.modalities.images.augment.views import Views
from acclimate.models import backbones
from acclimate.models.model import Model
from acclimate.recipe.cost import Speed
from acclimate.recipe.model_defaults import image_model, table_model
from acclimate.recipe.schema import Recipe
from acclimate.runtime import distributed
from acclimate.runtime.settings import filled
from acclimate.stages.base import Stage, Training
from acclimate.stages.solved.logistic import LogisticConfig
from acclimate.stages.trained.adversarial import AdversarialConfig
from acclimate.stages.trained.erm import ERMConfig
from acclimate.stages.trained.fixmatch import FixMatchConfig
from acclimate.stages.trained.swav import SwAVConfig

CHARACTER_VIEWS = {
    "zoom": 1.5, "levels": 0.5, "magnitude": 0.5, "tones": 0.15, "scratch": 0.4,
    "crop_area": 0.6, "shift": 0.08, "cutout": 0.3,
}  # fmt: skip
"""Characters lose their identity in a tight crop, but vary in size and stroke."""
PHOTO_VIEWS = {
    "zoom": 1.0, "levels": 0.0, "magnitude": 1.0, "tones": 1.0, "scratch": 0.0,
    "crop_area": 0.14, "shift": 0.125, "cutout": 0.5,
}  # fmt: skip
MILDER_VIEWS = {"magnitude": 0.4, "tones": 0.3, "cutout": 0.4}
"""The small CNN underfits photos under RandAugment's full ranges."""


def _symmetries(views: Views, images: ImageProfile) -> Views:
    # If the source has no colour, colour cannot be what tells the classes apart.
    recolour = images.source_is_grey and (images.polarity_differs or not images.target_is_grey)
    return filled(views, flip=not images.handed, recolour=recolour)


def _strengths(views: Views, images: ImageProfile, backbone: str | None) -> Views:
    if images.handed:
        return filled(views, **CHARACTER_VIEWS)
    if backbone == "small-cnn":
        views = filled(views, **MILDER_VIEWS)
    return filled(views, **PHOTO_VIEWS | ({"crop_area": 0.3} if images.side <= SMALL_SIDE else {}))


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
        batch, stage = (
            32,
            filled(
                stage, unlabelled_ratio=7 if roomy else 3, balance=float(bool(recipe.target_shares))
            ),
        )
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
        recipe = recipe.model_copy(update={"views": _symmetries(recipe.views, profile.images)})
    if start:
        size = start.layout.shape[0] if start.takes_images else None
        recipe = filled(recipe, backbone=start.architecture.name, pretrained=True, image_size=size)
        if (recipe.backbone, recipe.image_size) != (start.architecture.name, size):
            raise AcclimateError(
                "transfer keeps the run's backbone and image_size; leave them unset."
            )
    elif profile.images:
        recipe, notes = image_model(recipe, profile, speed, seconds)
    else:
        recipe = table_model(recipe, trains)
    if profile.images and trains:
        views = _strengths(recipe.views, profile.images, recipe.backbone)
        recipe = recipe.model_copy(update={"views": views})
    # Solvers cross-validate instead, and small sources need every label.
    recipe = filled(recipe, validation=0.05 if trains else 0.0)
    stages, baseline = (
        tuple(_stage(stage, recipe, profile, speed.device) for stage in part)
        for part in (recipe.stages, _baseline(recipe))
    )
    return recipe.model_copy(update={"stages": stages, "baseline": baseline}), notes
