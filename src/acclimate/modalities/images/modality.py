"""Images: folders, manifests, arrays, lists and tables of pictures."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from acclimate.compute import Budget, ItemCost, Speed
from acclimate.console import warn
from acclimate.data.class_descriptions import class_texts
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, blocks, report_unreadable, row_keys
from acclimate.data.options import Reading
from acclimate.modalities.base import C, Choices, Export, Modality, Shown, Traits
from acclimate.modalities.images import backbones, image_text
from acclimate.modalities.images import reader as decoding
from acclimate.modalities.images import reader as images
from acclimate.modalities.images.formats import (
    BLOCK,
    ImageFormat,
    decode_block,
    from_pixels,
    load_pixels,
)
from acclimate.modalities.images.reader import ImageReader
from acclimate.models.formats import Architecture, Views
from acclimate.models.model import Encoder
from acclimate.models.networks.backbones import Backbone, has_transformers
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# The properties of the images that defaults depend on, measured on a small sample.

SAMPLE = 160
SMALL_IMAGE_SAMPLE = 1000
THUMBNAIL = ImageFormat(size=32, channels=3)
SMALL_SIDE = 48


def _sample(items: Items, count: int) -> Items:
    """Chosen by content, so that names and order change nothing."""
    return items.select(np.argsort(items.keys, kind="stable")[:count])


def _side(items: Items) -> int:
    if isinstance(items.content, np.ndarray) and items.content.dtype != object:
        return int(np.sqrt(np.prod(items.content.shape[1:3])).round())
    sides = [side for path in _sample(items, SAMPLE).content if (side := images.typical_side(path))]
    return int(np.median(sides)) if sides else 0


def _thumbnails(items: Items, count: int) -> tuple[torch.Tensor, Items]:
    """(N, 3, 32, 32) in [0, 1], and the items they show."""
    sample = _sample(items, count)
    block, failures = decode_block(sample, np.arange(len(sample)), THUMBNAIL)
    if len(failures) == len(sample):
        report_unreadable(sample, failures, "images", strict=True)
    kept = np.delete(np.arange(len(sample)), list(failures))
    return torch.from_numpy(block[kept]).permute(0, 3, 1, 2) / 255, sample.select(kept)


def white_levels(dataset: Dataset) -> images.Whites:
    """One white for all images of over 8 bits, so that a darker image stays the darker one."""
    found: dict[str, set[float]] = {"I": set(), "F": set()}
    for items in dataset.by_role.values():
        # Sorted, so that the brightest of each kind is the one that stays.
        own = sorted(filter(None, map(images.own_white, _sample(items, SAMPLE).content)))
        for kind, white in dict(own).items():
            found[kind].add(white)
    found["I"] = found["I"] or {max(images.WHITE_LEVELS)}
    whites = {kind: max(levels) for kind, levels in found.items() if levels}
    for kind in [kind for kind, white in whites.items() if white > 4 * min(found[kind])]:
        warn(
            f"Some inputs' images reach {whites.pop(kind):g} and others' only "
            f"{min(found[kind]):g}, so each image is scaled by its own range."
        )
    return tuple(whites.items())


def _is_grey(thumbnails: torch.Tensor) -> bool:
    return bool((thumbnails.amax(1) - thumbnails.amin(1)).mean((1, 2)).max() < 0.004)


def _polarity(thumbnails: torch.Tensor) -> float:
    """Near 1 if images are light marks on a dark ground, near -1 for the reverse."""
    levels = thumbnails.mean(1).flatten(1)
    return float((levels.mean(1) - levels.median(1).values).sign().mean())


def _shapes(grey: torch.Tensor) -> torch.Tensor:
    small = F.avg_pool2d(grey, 2).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def _corners(grey: torch.Tensor) -> torch.Tensor:
    """How often each 3 x 3 pattern of light and dark occurs, wherever in the image."""
    light = (grey > grey.mean((2, 3), keepdim=True)).float()
    codes = F.conv2d(light, 2.0 ** torch.arange(9).view(1, 1, 3, 3)).flatten(1).round().long()
    return torch.zeros(len(grey), 512).scatter_add_(1, codes, torch.ones(codes.shape)).sqrt()


def _is_handed(grey: torch.Tensor) -> bool:
    """Whether either test tells images from their mirror images well above chance."""
    count = len(grey)
    if count < 20:
        return True  # Too few to tell, and not flipping is the safe mistake.
    real, mirrored = _shapes(grey), _shapes(grey.flip(3))
    nearest_real = (real @ real.T).fill_diagonal_(-1).amax(1)
    nearest_mirrored = (real @ mirrored.T).fill_diagonal_(-1).amax(1)
    by_shape = (nearest_real > nearest_mirrored + 1e-6).float().mean()
    changes = _corners(grey) - _corners(grey.flip(3))
    changes = changes / (changes.square().mean(0).sqrt() + 0.1)
    by_corners = ((changes * (changes.sum(0) - changes)).sum(1) > 1e-6).float().mean()
    return bool(max(by_shape, by_corners) > 0.7)


class ImageProfile:
    """Each property is measured when first asked for: frozen features need only the side."""

    def __init__(self, dataset: Dataset) -> None:
        self._source = max(dataset.sources, key=len)
        self._target = dataset.target or self._source
        self.side = max(_side(self._source), _side(self._target))
        """The typical side, in whichever domain has the larger images."""

    @cached_property
    def _labelled(self) -> tuple[torch.Tensor, Items]:
        return _thumbnails(self._source, SMALL_IMAGE_SAMPLE if self.side <= SMALL_SIDE else SAMPLE)

    @cached_property
    def _unlabelled(self) -> torch.Tensor:
        return _thumbnails(self._target, SAMPLE)[0]

    @property
    def source_is_grey(self) -> bool:
        return _is_grey(self._labelled[0])

    @property
    def target_is_grey(self) -> bool:
        return _is_grey(self._unlabelled)

    @property
    def polarity_differs(self) -> bool:
        """Light on dark in one domain, dark on light in the other."""
        return abs(_polarity(self._labelled[0]) - _polarity(self._unlabelled)) > 0.7

    @cached_property
    def handed(self) -> bool:
        """Mirror images can be told from real ones, as with digits and text."""
        return _is_handed(self._labelled[0].mean(1, keepdim=True))

    @property
    def pixel_accuracy(self) -> float:
        """Of nearest neighbours on raw pixels: high for simple, centred shapes."""
        thumbnails, shown = self._labelled
        shapes = _shapes(thumbnails.mean(1, keepdim=True))
        nearest = (shapes @ shapes.T).fill_diagonal_(-1).argmax(1).numpy()
        return float(np.mean(shown.known_labels[nearest] == shown.known_labels))


# The recipe, backbone and input size for images, where the user leaves them open.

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


# How far views of these images may stray, where the user leaves that open.

CHARACTER_VIEWS = {
    "zoom": 1.5, "levels": 0.5, "magnitude": 0.5, "tones": 0.15, "scratch": 0.4,
    "crop_area": 0.6, "shift": 0.08, "cutout": 0.3,
}  # fmt: skip
"""Characters lose their identity in a tight crop, but vary in size and stroke."""
PHOTO_VIEWS = {
    "zoom": 1.0, "levels": 0.0, "magnitude": 1.0, "tones": 1.0, "scratch": 0.0,
    "crop_area": 0.14, "shift": 0.125, "cutout": 0.5,
}  # fmt: skip
PAPER_VIEWS = {key: value for key, value in PHOTO_VIEWS.items() if key != "crop_area"}
PAPER_VIEWS |= {"recolour": False, "even_contrast": False}
"""Mirroring and the least crop are still chosen from the data, as both can change its class."""
MILDER_VIEWS = {"magnitude": 0.4, "tones": 0.3, "cutout": 0.4}
"""The small CNN underfits photos under RandAugment's full ranges."""


def with_symmetries(views: Views, images: ImageProfile) -> Views:
    # If the source has no colour, colour cannot be what tells the classes apart.
    recolour = images.source_is_grey and (images.polarity_differs or not images.target_is_grey)
    return filled(views, flip=not images.handed, recolour=recolour)


def with_strengths(views: Views, images: ImageProfile, backbone: str | None) -> Views:
    if images.handed:
        return filled(views, **CHARACTER_VIEWS)
    if backbone == "small-cnn":
        views = filled(views, **MILDER_VIEWS)
    return filled(views, **PHOTO_VIEWS | ({"crop_area": 0.3} if images.side <= SMALL_SIDE else {}))


# Images: folders, manifests, arrays, lists and tables of pictures.

FLOPS_PER_PIXEL = 3000
SKETCH = ImageFormat(size=16, channels=3)
SMALL_CNN_KEYS = {"width", "depth", "even_contrast", "grid_features"}


class Images(Modality[ImageFormat]):
    reader = ImageReader()
    paper_views = PAPER_VIEWS
    Format = ImageFormat

    def load(self, items: Items, layout: ImageFormat) -> tuple[Pool, Failures]:
        pixels, failures = load_pixels(items, layout)
        return Pool.of(pixels, items.keys), failures

    def stream(
        self, items: Items, layout: ImageFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        for index in blocks(len(items), BLOCK):
            yield index, *decode_block(items, index, layout)

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Keyed by what the images show rather than by their files' bytes."""
        pixels, failures = load_pixels(items, SKETCH)
        rows = pixels[np.arange(len(items))].reshape(len(items), -1)
        return Pool.of(rows, row_keys(pd.DataFrame(rows.view(np.uint64)))), failures

    def show(self, items: Items, position: int) -> Shown:
        try:
            return Shown(picture=decoding.decode(items.content[position]))
        except decoding.UnreadableImage as error:
            return Shown(text=f"This image can no longer be read: {error}.")

    def show_row(self, row: np.ndarray, layout: ImageFormat) -> Shown:
        return Shown(picture=row)

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        return choose_recipe(wishes, dataset, budget)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        images = dataset.once(ImageProfile)
        notes: list[str] = []
        if trains:  # First, because the small CNN's shape depends on them.
            choices = choices.model_copy(update={"views": with_symmetries(choices.views, images)})
        if not has_model:
            choices, notes = choose_model(choices, dataset, budget, trains)
        if trains:
            views = with_strengths(choices.views, images, choices.backbone)
            choices = choices.model_copy(update={"views": views})
        if choices.views.flip is False and images.handed:
            notes.append("Images are not mirrored: mirror images do not look like this data.")
        return choices, notes

    def layout(self, choices: Choices, dataset: Dataset) -> ImageFormat:
        assert choices.backbone and choices.image_size and choices.channels, "not resolved"
        height, width = backbones.describe(choices.backbone).required_size or (1, 1)
        return ImageFormat(
            size=choices.image_size,
            channels=choices.channels,
            whites=dataset.once(white_levels),
            aspect=width / height,
        )

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        described = backbones.describe(choices.backbone).architecture
        keys = SMALL_CNN_KEYS if choices.backbone == backbones.SMALL_CNN else set()
        options = described.options | choices.model_dump(include=keys, exclude_none=True)
        changes = {"small_stem": bool(choices.small_stem), "options": options}
        return described.model_copy(update=changes)

    def cost(self, architecture: Architecture, layout: ImageFormat) -> ItemCost:
        flops = backbones.forward_flops(architecture, layout.network_shape)
        return ItemCost(flops, FLOPS_PER_PIXEL * layout.size**2)

    def can_tune(self, choices: Choices) -> bool:
        """An encoder can use the class names only while it stays as it is."""
        return not image_text.reads_text(self.architecture(choices))

    def habits(self, choices: Choices) -> Traits:
        size, built_in = choices.image_size or 0, choices.backbone == backbones.SMALL_CNN
        convolutional = "net" in str(choices.backbone).rpartition("/")[2]
        return Traits(
            scratch_rate=1e-2 if built_in else 3e-3,
            tuning_rate=2e-3 if built_in else 2e-4 if convolutional else 1e-5,
            large_items=size > 64,
            local_crops=6 if size >= 64 else 2 * (size >= 32),
            # The paper's l2 radius of 1 at 224 px, and near the customary 0.5 at 32 px.
            attack_radii={"l2": round((size / 224) ** 0.5, 2), "linf": 2 / 255},
        )

    def describe(self, choices: Choices) -> str:
        origin = "pretrained " if choices.pretrained else ""
        return f"{origin}{choices.backbone} at {choices.image_size} px"

    def build_encoder(self, architecture: Architecture, layout: ImageFormat) -> nn.Module:
        return backbones.build(architecture, layout.network_shape)

    def load_encoder(self, name: str, architecture: Architecture, layout: ImageFormat) -> Backbone:
        return backbones.load_pretrained(name, architecture, layout.network_shape)

    def embed_texts(self, pretrained: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        if not image_text.reads_text(pretrained.architecture):
            return None
        return image_text.embed_texts(pretrained.architecture, texts)

    def example(self, layout: ImageFormat, reading: Reading) -> pd.DataFrame:
        Image.linear_gradient("L").resize((16, 16)).save(file := io.BytesIO(), "PNG")
        return pd.DataFrame({"image": [file.getvalue()]})

    def export(self, model: Network, layout: ImageFormat, rows: np.ndarray) -> Export:
        return from_pixels(model, layout, rows)
