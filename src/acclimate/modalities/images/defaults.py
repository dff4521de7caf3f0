"""The recipe, backbone and input size for images, where the user leaves them open."""

from dataclasses import dataclass

import numpy as np

from acclimate.data.class_descriptions import class_texts
from acclimate.data.dataset import Dataset
from acclimate.deep.backbones import has_transformers
from acclimate.modalities.base import C, Choices
from acclimate.modalities.images import backbones, image_text
from acclimate.modalities.images.profile import SMALL_SIDE, ImageProfile
from acclimate.runtime.progress import warn
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget, Speed

BEST_BACKBONE = "facebook/dinov2-small"
LIGHT_BACKBONE = "resnet18.a1_in1k"
IMAGE_TEXT_BACKBONE = "google/siglip-base-patch16-224"
SIMPLE_SHAPES = 0.8
EMBEDDING_SHARE_OF_BUDGET = 0.8
SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE = 1000, 50
SIZE_LADDER = (1, 0.75, 0.57, 0.43, 0.29)
SMALLEST_GOOD_SCALE = 0.5
CHARACTER_SIDE = 28
"""Enough for one character, and a quarter cheaper than 32."""


@dataclass(frozen=True)
class Embedding:
    """A pretrained backbone and size with which all the images can be embedded in the budget."""

    backbone: str
    image_size: int
    source_limit: int | None
    flops: float
    reasons: list[str]


def choose_embedding(
    dataset: Dataset, backbone: str | None, image_size: int | None, speed: Speed, seconds: float
) -> Embedding:
    profile = dataset.profile
    reasons, candidates = [], [backbone] if backbone else [BEST_BACKBONE, LIGHT_BACKBONE]
    if not backbone and not has_transformers():
        candidates = [LIGHT_BACKBONE]
        reasons.append(
            "DINOv2 is far more accurate on photos: install the 'dinov2' extra to use it."
        )
    least_source = min(
        profile.source_count, max(SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE * profile.classes)
    )
    for name in candidates:
        description = backbones.describe(name)
        step, native = description.size_step, description.native_size
        # Enlarging helps, as the weights expect large objects, but only so far.
        useful = max(1.35 * dataset.once(ImageProfile).side, 0.57 * native)
        scales = [scale for scale in SIZE_LADDER if scale * native <= useful]
        if name != candidates[-1]:
            scales = [scale for scale in scales if scale >= SMALLEST_GOOD_SCALE]
        sizes = [max(1, round(scale * native / step)) * step for scale in scales]
        for size in [image_size] if image_size else sizes:
            shape = (size, size, description.channels)
            flops = backbones.forward_flops(description.architecture, shape)
            affordable = speed.embeddable(flops, EMBEDDING_SHARE_OF_BUDGET * seconds)
            room = affordable - profile.target_count
            if room >= least_source:
                break
        else:
            continue
        break
    limit = max(room, least_source) if room < profile.source_count else None
    if limit and limit < profile.source_count:
        reasons.append(f"To fit the time, {limit:,} of the source's images are used.")
    return Embedding(name, size, limit, flops, reasons)


def _named_backbone(choices: Choices) -> str | None:
    """Describing the classes asks for an encoder that can read, too large to fetch unasked."""
    is_asked_for = choices.class_descriptions and choices.pretrained is not False
    return choices.backbone or (IMAGE_TEXT_BACKBONE if is_asked_for else None)


def _suggest_image_text(dataset: Dataset) -> list[str]:
    if not dataset.task.classes:
        return []
    how = f"pass --backbone {IMAGE_TEXT_BACKBONE}"
    if class_texts(dataset.classes, {}) is None:
        how = "put the classes into words with --class-descriptions"
    return [
        "An encoder that also reads the class names is often more accurate, but is slower and an "
        f"800 MB download. To use one, {how}."
    ]


def choose_recipe(wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
    images, backbone = dataset.once(ImageProfile), _named_backbone(wishes)
    if backbone and not backbones.describe(backbone).has_weights:
        return "balanced-stoc", f"{backbone} has no pretrained weights"
    if backbone and image_text.reads_text(backbones.describe(backbone).architecture):
        return "frozen", f"{backbone} can use the class names only while it stays as it is"
    if backbone is None and not wishes.pretrained and images.side <= SMALL_SIDE:
        if images.pixel_accuracy >= SIMPLE_SHAPES:
            return "balanced-stoc", "the images are small, simple shapes, best learnt from scratch"
        if images.handed:
            return "balanced-stoc", "the images are small and look like characters, not photos"
    return "frozen", "pretrained features suit these images"


def _as_backbone_requires(choices: C) -> tuple[C, list[str]]:
    """Fill in the size and channels from a named backbone's config, with notes for the plan."""
    if not choices.backbone:
        return choices, []
    described = backbones.describe(choices.backbone)
    notes = list(described.notes)
    if (size := described.required_size) and not choices.image_size:
        choices = filled(choices, image_size=max(size))
        notes.append(
            f"Pictures are resized to {size[1]} x {size[0]} px, as the config of "
            f"{choices.backbone} states. Pass --image-size for another size."
        )
    return filled(choices, channels=described.channels), notes


def choose_model(choices: C, dataset: Dataset, budget: Budget, trains: bool) -> tuple[C, list[str]]:
    images, speed, seconds = dataset.once(ImageProfile), budget.speed, budget.seconds
    choices = filled(choices, backbone=_named_backbone(choices))
    has_weights = bool(choices.backbone and backbones.describe(choices.backbone).has_weights)
    choices = filled(choices, pretrained=has_weights)
    if choices.pretrained and choices.backbone and not has_weights:
        warn(f"{choices.backbone} has no pretrained weights, so it starts from random ones.")
        choices = choices.model_copy(update={"pretrained": False})
    if choices.pretrained:
        is_size_given = choices.backbone and choices.image_size
        choices, notes = _as_backbone_requires(choices)
        choices = filled(choices, channels=3, small_stem=False)
        if is_size_given:
            return choices, notes
        # Training costs many passes over the images, where embedding costs one.
        chosen = choose_embedding(
            dataset, choices.backbone, choices.image_size, speed, seconds / (10 if trains else 1)
        )
        if not trains:
            notes += chosen.reasons + ([] if choices.backbone else _suggest_image_text(dataset))
            choices = filled(choices, source_limit=chosen.source_limit)
        return filled(choices, backbone=chosen.backbone, image_size=chosen.image_size), notes

    on_cpu = speed.device.type == "cpu"
    largest = (48 if seconds < 3600 else 96) if on_cpu else (128 if seconds < 7200 else 224)
    if images.handed and images.side <= 32:
        largest = CHARACTER_SIDE
    choices = filled(
        choices,
        image_size=int(np.clip(round(images.side / 4) * 4, 16, largest)),
        channels=1 if images.source_is_grey and images.target_is_grey else 3,
        backbone="small-cnn" if on_cpu or images.side <= SMALL_SIDE else "resnetblur18",
    )
    assert choices.backbone and choices.image_size
    if choices.backbone == "small-cnn":
        width = (16 if seconds < 1200 else 32) if on_cpu else 64
        shape_only = bool(images.handed or choices.views.recolour)
        return filled(choices, width=width, depth=2, even_contrast=shape_only), []
    plain_resnet = (
        choices.backbone.partition(".")[0].removeprefix("resnet").removeprefix("blur").isdigit()
    )
    return filled(choices, small_stem=plain_resnet and choices.image_size <= SMALL_SIDE), []
