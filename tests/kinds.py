"""Tiny data of each kind. A new modality adds one entry, and test_modalities.py does the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from samples import TINY, blob_tables, shape_images, write_folder
from signal_samples import waves, write_clips
from text_samples import write_reviews


@dataclass(frozen=True)
class Kind:
    write: Callable
    """Writes a labelled source and a labelled, shifted target under a folder; gives their paths."""
    overrides: dict = field(default_factory=dict)
    """Recipe keys that make `stoc` tiny and keep it offline."""
    backbone: Callable = lambda root: None
    """Gives what keeps the default recipe offline."""
    has_own_export_test: bool = False
    """Tracing an export of any length takes seconds, so such a kind does it once."""


def _images(root):
    source = write_folder(root / "source", *shape_images(48))
    return source, write_folder(root / "target", *shape_images(30, seed=1, shifted=True))


def _tiny_resnet(root):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models._hub.save_for_hf(model, root / "resnet", safe_serialization=True)
    return root / "resnet"


def _table(root):
    paths = root / "source.csv", root / "target.csv"
    for path, frame in zip(paths, blob_tables(), strict=True):
        frame.to_csv(path, index=False)
    return paths


def _sound(root):
    return write_clips(root / "source", 30), write_clips(root / "target", 18, 16000, gain=0.1)


def _series(root):
    paths = root / "source.npz", root / "target.npz"
    for path, (series, labels) in zip(paths, (waves(30), waves(18, 1, gain=2)), strict=True):
        np.savez(path, series=series, labels=labels)
    return paths


KINDS = {
    "images": Kind(_images, TINY, _tiny_resnet),
    "table": Kind(_table, TINY | {"width": 16}),
    "text": Kind(write_reviews, TINY | {"width": 16, "tfidf_width": 16}, lambda root: "tf-idf"),
    "sound": Kind(_sound, TINY, lambda root: "log-mel", has_own_export_test=True),
    "series": Kind(_series, TINY, has_own_export_test=True),
}
