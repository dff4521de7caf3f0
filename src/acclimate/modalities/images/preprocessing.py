"""What the config files of timm and transformers say about the pictures that a network takes."""

from typing import Any

import numpy as np

USUAL_MEAN, USUAL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Size = tuple[int, int]
"""The height and the width."""


def as_size(stated: Any) -> Size | None:
    """Read a size in any of its spellings: a number, a pair, or a dict with named edges."""
    if isinstance(stated, dict):
        stated = stated.get("shortest_edge") or [stated.get("height"), stated.get("width")]
    height, width = stated if isinstance(stated, list | tuple) else (stated, stated)
    return (int(height), int(width)) if height and width else None


def timm_input(config: dict[str, Any]) -> tuple[int, Size | None]:
    """Return the channels and size in a config.json. The model's own arguments come first."""
    arguments = config.get("model_args") or {}
    channels, *size = config.get("pretrained_cfg", config).get("input_size") or (3, None, None)
    return arguments.get("in_chans") or channels, as_size(arguments.get("img_size") or size)


def processor_size(settings: dict[str, Any]) -> Size | None:
    """Return the size of the pictures that come out of a transformers image processor."""
    cropped = settings.get("do_center_crop", True) and as_size(settings.get("crop_size"))
    return cropped or (as_size(settings.get("size")) if settings.get("do_resize", True) else None)


def processor_statistics(settings: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and deviation that scale levels in [0, 1] as the image processor would."""
    mean = np.array(settings.get("image_mean") or USUAL_MEAN)
    deviation = np.array(settings.get("image_std") or USUAL_DEVIATION)
    if settings.get("do_normalize") is False:
        mean, deviation = np.zeros(1), np.ones(1)
    white = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", 1) else 255
    # EfficientNet's processor can also subtract 1, and divide by the deviation a second time.
    mean = mean + bool(settings.get("rescale_offset"))
    if settings.get("include_top"):
        deviation = deviation * settings["image_std"]
    return mean / white, deviation / white
