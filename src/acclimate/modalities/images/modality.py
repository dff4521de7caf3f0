"""Images: what is measured on a sample of them, and the defaults that follow from it."""

import io
from collections.abc import Iterator
from functools import cached_property
from statistics import median

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image

from acclimate.console import warn
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, report_unreadable, row_keys
from acclimate.data.options import Reading
from acclimate.extras import has, install_command
from acclimate.modalities import pretrained
from acclimate.modalities.base import C, Choices, Modality, Planner, Shown, Traits, with_views
from acclimate.modalities.files import sample_of
from acclimate.modalities.images import formats, reader
from acclimate.modalities.images.augment import LARGE_SIDE
from acclimate.modalities.images.backbones import (
    IMAGE_TEXT_BACKBONE,
    IMAGE_TEXT_SIZE,
    SMALL_CNN,
    ImageEncoders,
    describe,
    reads_text,
)
from acclimate.modalities.images.formats import ImageFormat, is_one_array, load_pixels
from acclimate.modalities.images.joined import parts_of
from acclimate.modalities.pretrained import affordable_items, fewest_items, source_limit
from acclimate.models.formats import Architecture
from acclimate.models.networks.hardware import Budget
from acclimate.models.view_embedding import view_count
from acclimate.settings import filled

# Measuring a sample

SAMPLE, SMALL_IMAGE_SAMPLE = 160, 1000
SMALL_SIDE = 48


def _side(items: Items) -> int:
    """Return the median side of the images, or 0 if none can be read."""
    if is_one_array(items):
        return reader.side_of(items.content[0])
    sides = [side for side in map(reader.side_of, sample_of(items, SAMPLE).content) if side]
    return int(np.median(sides)) if sides else 0


def white_levels(dataset: Dataset) -> reader.Whites:
    """Choose one white for all images of over 8 bits, so that a darker image stays darker."""
    found: dict[str, set[float]] = {"I": set(), "F": set()}
    for items in dataset.by_role.values():
        measured = map(reader.white_of, sample_of(items, SAMPLE).content)
        # Sorted, so that the brightest of each kind is the one that stays.
        for kind, white in dict(sorted(filter(None, measured))).items():
            found[kind].add(white)
    found["I"] = found["I"] or {max(reader.WHITE_LEVELS)}
    whites = {kind: max(levels) for kind, levels in found.items() if levels}
    for kind in [kind for kind, white in whites.items() if white > 4 * min(found[kind])]:
        warn(
            f"Pixel values go up to {whites.pop(kind):g} in some inputs but only to "
            f"{min(found[kind]):g} in others, so each image is scaled by its own range."
        )
    return tuple(whites.items())


def _shapes(grey: torch.Tensor) -> torch.Tensor:
    """Return unit vectors of coarse pixels, whose products are their correlations."""
    small = F.avg_pool2d(grey, 2).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def _corners(grey: torch.Tensor) -> torch.Tensor:
    """Count how often each 3 x 3 pattern of light and dark occurs, wherever in the image."""
    light = (grey > grey.mean((2, 3), keepdim=True)).float()
    codes = F.conv2d(light, 2.0 ** torch.arange(9).view(1, 1, 3, 3)).flatten(1).round().long()
    return torch.zeros(len(grey), 512).scatter_add_(1, codes, torch.ones(codes.shape)).sqrt()


class Thumbnails:
    """A sample of one domain at 32 px, and the properties that are measured on it."""

    def __init__(self, items: Items, count: int) -> None:
        sample, layout = sample_of(items, count), ImageFormat(size=32, channels=3)
        rows, failures = formats.decode_rows(sample, np.arange(len(sample)), layout)
        if len(failures) == len(sample):
            report_unreadable(sample, failures, "images", strict=True)
        kept = np.delete(np.arange(len(sample)), list(failures))
        images = torch.from_numpy(rows[kept]).permute(0, 3, 1, 2) / 255
        self.items, self.grey = sample.select(kept), images.mean(1, keepdim=True)
        self.is_grey = bool((images.amax(1) - images.amin(1)).mean((1, 2)).max() < 0.004)
        levels = self.grey.flatten(1)
        self.polarity = float((levels.mean(1) - levels.median(1).values).sign().mean())
        """Near 1 for light marks on a dark ground, and near -1 for the reverse."""

    @cached_property
    def has_direction(self) -> bool:
        """Whether mirrored images look different from real ones, as digits and text do.

        Whole shapes show it for centred characters, and small corners for lines of text.
        """
        if len(self.grey) < 20:
            return True  # Too few to decide, and not flipping is the safe mistake.
        real, mirrored = _shapes(self.grey), _shapes(self.grey.flip(3))
        nearest_real = (real @ real.T).fill_diagonal_(-1).amax(1)
        nearest_mirrored = (real @ mirrored.T).fill_diagonal_(-1).amax(1)
        by_shape = (nearest_real > nearest_mirrored + 1e-6).float().mean()
        changes = _corners(self.grey) - _corners(self.grey.flip(3))
        changes = changes / (changes.square().mean(0).sqrt() + 0.1)
        by_corners = ((changes * (changes.sum(0) - changes)).sum(1) > 1e-6).float().mean()
        return bool(max(by_shape, by_corners) > 0.7)

    def pixel_accuracy(self) -> float:
        """Return the accuracy of nearest neighbours on pixels: high for simple, centred shapes."""
        shapes, labels = _shapes(self.grey), self.items.known_labels
        nearest = (shapes @ shapes.T).fill_diagonal_(-1).argmax(1).numpy()
        return float(np.mean(labels[nearest] == labels))


class ImageProfile:
    """Both domains' samples, each decoded when first asked for. Get it with `dataset.once`."""

    def __init__(self, dataset: Dataset) -> None:
        self._source = max(dataset.sources, key=len, default=dataset.first)
        self._target = dataset.target or self._source
        self.side = max(_side(self._source), _side(self._target))
        """The typical side, in whichever domain has the larger images."""

    @cached_property
    def source(self) -> Thumbnails:
        return Thumbnails(self._source, SMALL_IMAGE_SAMPLE if self.side <= SMALL_SIDE else SAMPLE)

    @cached_property
    def target(self) -> Thumbnails:
        return Thumbnails(self._target, SAMPLE)


# Choosing the backbone and the size

SMALL_BACKBONE, LIGHT_BACKBONE = "facebook/dinov2-small", "resnet18.a1_in1k"
SIMPLE_SHAPES = 0.8
"""The pixel accuracy from which small images are better learned from scratch."""
SCALES = (1, 0.75, 0.57, 0.43, 0.29)
"""Fractions of a backbone's native size. Below the middle one, a lighter backbone does better."""
CHARACTER_SIDE = 28
"""The side in pixels that is enough for one character. It costs a quarter less than 32."""


def _both_backbones() -> str:
    return f"{IMAGE_TEXT_BACKBONE}+{SMALL_BACKBONE}"


def _named_backbone(choices: Choices) -> str | None:
    """Return the backbone that the user asked for, by name or by describing the classes."""
    is_asked_for = choices.class_descriptions and choices.pretrained is not False
    return choices.backbone or (_both_backbones() if is_asked_for else None)


def _default_backbones(trains: bool) -> Iterator[str]:
    """Yield the pretrained backbones that are available, the best first."""
    if has("dinov2"):
        if not trains and pretrained.is_available(IMAGE_TEXT_BACKBONE):
            yield from (_both_backbones(), IMAGE_TEXT_BACKBONE)
        yield SMALL_BACKBONE
    yield LIGHT_BACKBONE


def _candidates(
    choices: Choices, side: int, trains: bool
) -> Iterator[tuple[str, Architecture, ImageFormat]]:
    """Yield the pretrained backbones and sizes that are worth trying, the best first."""
    for name in [choices.backbone] if choices.backbone else _default_backbones(trains):
        described = describe(name)
        step, native, fair = described.size_step, described.native_size, median(SCALES)
        # Enlarging helps, as the weights expect large objects, but only so far.
        most, least = max(1.35 * side / native, fair), fair
        if name in (choices.backbone, LIGHT_BACKBONE):  # Nothing lighter is left.
            least = 0
        elif name.startswith(IMAGE_TEXT_BACKBONE):  # It gains from its size on any image.
            least = IMAGE_TEXT_SIZE / native
            most = max(most, SCALES[1]) if name != IMAGE_TEXT_BACKBONE else SCALES[1]
        sizes = [max(1, round(s * native / step)) * step for s in SCALES if least <= s <= most]
        for size in [choices.image_size] if choices.image_size else sizes:
            yield name, described.architecture, ImageFormat(size=size, channels=described.channels)


def _advice(chosen: str) -> list[str]:
    """Return a note on the encoders that would do better than the default, or cost less."""
    if not has("dinov2"):
        return [f"For far more accurate encoders of photos, run: {install_command('dinov2')}"]
    if chosen.startswith(IMAGE_TEXT_BACKBONE):
        return [f"For a quicker and smaller model, pass --backbone {SMALL_BACKBONE}."]
    return [f"{IMAGE_TEXT_BACKBONE} is usually more accurate. To use it, raise --minutes."]


def _pretrained(choices: C, dataset: Dataset, budget: Budget, trains: bool) -> tuple[C, list[str]]:
    """Fill in the best pretrained backbone and size with which the images fit the time."""
    is_size_given, notes = choices.backbone and choices.image_size, list[str]()
    if choices.backbone:
        described = describe(choices.backbone)
        choices, notes = filled(choices, channels=described.channels), list(described.notes)
        if (size := described.required_size) and not choices.image_size:
            choices = filled(choices, image_size=max(size))
            notes.append(
                f"Images are resized to {size[1]} x {size[0]} px, as the config of "
                f"{choices.backbone} states. Pass --image-size for another size."
            )
    choices = filled(choices, channels=3, small_stem=False)
    if is_size_given:
        return choices, notes
    for name, architecture, layout in _candidates(choices, dataset.once(ImageProfile).side, trains):
        chosen = filled(choices, backbone=name, image_size=layout.size)
        flops = Images.encoders.cost(architecture, layout).flops
        affordable = affordable_items(budget, flops, passes=10 if trains else 1)
        affordable -= 0 if trains else view_count(layout, dataset.profile)
        if affordable >= fewest_items(dataset):
            break
    if trains:
        return chosen, notes
    limit, limit_notes = source_limit(dataset, affordable, "images")
    notes += limit_notes + ([] if choices.backbone else _advice(name))
    return filled(chosen, source_limit=limit), notes


def _from_scratch(choices: C, images: ImageProfile, budget: Budget) -> C:
    """Fill in a network and a size that can be trained from random weights in the time."""
    on_cpu, seconds = budget.speed.device.type == "cpu", budget.seconds
    largest = (48 if seconds < 3600 else 96) if on_cpu else (128 if seconds < 7200 else 224)
    if images.source.has_direction and images.side <= 32:
        largest = CHARACTER_SIDE
    size = choices.image_size or int(np.clip(round(images.side / 4) * 4, 16, largest))
    is_small = on_cpu or images.side <= SMALL_SIDE
    backbone = choices.backbone or (SMALL_CNN if is_small else "resnetblur18")
    channels = 1 if images.source.is_grey and images.target.is_grey else 3
    choices = filled(choices, backbone=backbone, image_size=size, channels=channels)
    if backbone == SMALL_CNN:
        width = (16 if seconds < 1200 else 32) if on_cpu else 64
        shape_only = bool(images.source.has_direction or choices.views.recolour)
        return filled(choices, width=width, depth=2, even_contrast=shape_only)
    is_resnet = backbone.partition(".")[0].removeprefix("resnet").removeprefix("blur").isdigit()
    return filled(choices, small_stem=is_resnet and size <= SMALL_SIDE)


def _choose_model(
    choices: C, dataset: Dataset, budget: Budget, trains: bool
) -> tuple[C, list[str]]:
    backbone = _named_backbone(choices)
    has_weights = bool(backbone and describe(backbone).has_weights)
    choices = filled(choices, backbone=backbone, pretrained=has_weights)
    if choices.pretrained and backbone and not has_weights:
        warn(f"{backbone} has no pretrained weights, so it starts from random ones.")
        choices = choices.model_copy(update={"pretrained": False})
    if choices.pretrained:
        return _pretrained(choices, dataset, budget, trains)
    return _from_scratch(choices, dataset.once(ImageProfile), budget), []


# Choosing how strongly views change the images

CHARACTER_VIEWS = {
    "zoom": 1.5, "levels": 0.5, "magnitude": 0.5, "tones": 0.15, "scratch": 0.4,
    "crop_area": 0.6, "shift": 0.08, "cutout": 0.3,
}  # fmt: skip
"""Characters cannot be recognised in a tight crop, but vary in size and stroke."""
PHOTO_VIEWS = {
    "zoom": 1.0, "levels": 0.0, "magnitude": 1.0, "tones": 1.0, "scratch": 0.0,
    "crop_area": 0.14, "shift": 0.125, "cutout": 0.5,
}  # fmt: skip
PAPER_VIEWS = {key: value for key, value in PHOTO_VIEWS.items() if key != "crop_area"}
PAPER_VIEWS |= {"recolour": False, "even_contrast": False}
"""Mirroring and the smallest crop still come from the data, as both can change an image's class."""


def _with_flip_and_recolour(choices: C, images: ImageProfile) -> C:
    """Choose whether views may mirror and recolour the images."""
    # If the source has no colour, colour cannot be what separates the classes.
    recolour = images.source.is_grey and (
        abs(images.source.polarity - images.target.polarity) > 0.7 or not images.target.is_grey
    )
    return with_views(choices, flip=not images.source.has_direction, recolour=recolour)


def _with_strengths(choices: C, images: ImageProfile) -> C:
    """Choose how strong the views are, for characters or for photos."""
    if images.source.has_direction:
        return with_views(choices, **CHARACTER_VIEWS)
    if choices.backbone == SMALL_CNN:  # It underfits photos under RandAugment's full ranges.
        choices = with_views(choices, magnitude=0.4, tones=0.3, cutout=0.4)
    if images.side <= SMALL_SIDE:
        choices = with_views(choices, crop_area=0.3)
    return with_views(choices, **PHOTO_VIEWS)


class ImagePlanner(Planner[ImageFormat]):
    paper_views = PAPER_VIEWS

    def choose_recipe(self, wishes: Choices, dataset: Dataset) -> tuple[str, str]:
        images, backbone = dataset.once(ImageProfile), _named_backbone(wishes)
        if backbone and not describe(backbone).has_weights:
            return "balanced-stoc", f"{backbone} has no pretrained weights"
        if backbone and reads_text(parts_of(describe(backbone).architecture)[0]):
            return "frozen", f"{backbone} can use the class names only if it is not trained"
        if backbone is None and not wishes.pretrained and images.side <= SMALL_SIDE:
            if images.source.pixel_accuracy() >= SIMPLE_SHAPES:
                reason = "the images are small, simple shapes, which are best learned from scratch"
                return "balanced-stoc", reason
            if images.source.has_direction:
                return "balanced-stoc", "the images are small and look like characters, not photos"
        return "frozen", "pretrained features suit these images"

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        images, notes = dataset.once(ImageProfile), list[str]()
        if trains:  # First, because the small CNN's shape depends on them.
            choices = _with_flip_and_recolour(choices, images)
        if not has_model:
            choices, notes = _choose_model(choices, dataset, budget, trains)
        if trains:
            choices = _with_strengths(choices, images)
        if choices.views.flip is False and images.source.has_direction:
            notes.append("Training does not mirror the images, as mirrored ones look unrealistic.")
        return choices, notes

    def layout(self, choices: Choices, dataset: Dataset) -> ImageFormat:
        size, channels, whites = choices.image_size, choices.channels, dataset.once(white_levels)
        assert choices.backbone and size and channels, "the recipe is not resolved"
        height, width = describe(choices.backbone).required_size or (1, 1)
        return ImageFormat(size=size, channels=channels, whites=whites, aspect=width / height)

    def architecture(self, choices: Choices) -> Architecture:
        described = describe(str(choices.backbone)).architecture
        changes: dict[str, object] = {"small_stem": bool(choices.small_stem)}
        if choices.backbone == SMALL_CNN:
            keys = {"width", "depth", "even_contrast", "grid_features"}
            changes["options"] = choices.model_dump(include=keys, exclude_none=True)
        return described.model_copy(update=changes)

    def traits(self, choices: Choices) -> Traits:
        size, built_in = choices.image_size or 0, choices.backbone == SMALL_CNN
        convolutional = "net" in str(choices.backbone).rpartition("/")[2]
        return Traits(
            f"{'pretrained ' if choices.pretrained else ''}{choices.backbone} at {size} px",
            scratch_rate=1e-2 if built_in else 3e-3,
            tuning_rate=2e-3 if built_in else 2e-4 if convolutional else 1e-5,
            large_items=size > LARGE_SIDE,
            local_crops=6 if size >= LARGE_SIDE else 2 * (size >= 32),
            # The paper's l2 radius of 1 at 224 px, and near the customary 0.5 at 32 px.
            attack_radii={"l2": round((size / 224) ** 0.5, 2), "linf": 2 / 255},
        )

    def choose_teacher(self, choices: C, dataset: Dataset, budget: Budget) -> C:
        """Prefer the encoder that reads class names, which gains far more than any other."""
        if not choices.backbone and has("dinov2") and pretrained.is_available(IMAGE_TEXT_BACKBONE):
            choices = filled(choices, backbone=IMAGE_TEXT_BACKBONE, image_size=IMAGE_TEXT_SIZE)
        return super().choose_teacher(choices, dataset, budget)

    def can_tune(self, choices: Choices) -> bool:
        """Return false if the encoder to tune, the last, reads class names. Tuning spoils that."""
        return not reads_text(parts_of(self.architecture(choices))[-1])


class Images(Modality[ImageFormat]):
    reader = reader.ImageReader()
    Format = ImageFormat
    planner = ImagePlanner()
    encoders = ImageEncoders()
    stream = staticmethod(formats.stream_pixels)

    def load(self, items: Items, layout: ImageFormat) -> tuple[Pool, Failures]:
        pixels, failures = load_pixels(items, layout)
        return Pool.of(pixels, items.keys), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Return 16 px thumbnails, keyed by what they show rather than by their files' bytes."""
        pixels, failures = load_pixels(items, ImageFormat(size=16, channels=3))
        rows = pixels[np.arange(len(items))].reshape(len(items), -1)
        return Pool.of(rows, row_keys(pd.DataFrame(rows.view(np.uint64)))), failures

    def show_row(self, row: np.ndarray, layout: ImageFormat) -> Shown:
        return Shown(picture=row)

    def example(self, layout: ImageFormat, reading: Reading) -> pd.DataFrame:
        Image.linear_gradient("L").resize((16, 16)).save(file := io.BytesIO(), "PNG")
        return pd.DataFrame({"image": [file.getvalue()]})
