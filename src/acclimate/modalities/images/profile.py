"""The properties of the images that defaults depend on, measured on a small sample."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.prepare import report_unreadable
from acclimate.modalities.images import decoding as images
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.pixels import decode_block
from acclimate.runtime.progress import warn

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
