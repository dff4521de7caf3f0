"""The new tasks of the robust-transfer grid: torchvision's six, or a user's folders."""

from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.modalities.images import decoding as images
from acclimate.modalities.reading import read
from acclimate.runtime.progress import track

SHRUNK_SIDE = 32
_TRAIN_FLAG: tuple[dict[str, Any], ...] = ({"train": True}, {"train": False})
_TRAINVAL: tuple[dict[str, Any], ...] = ({"split": "trainval"}, {"split": "test"})
_TRAIN: tuple[dict[str, Any], ...] = ({"split": "train"}, {"split": "test"})
TORCHVISION_TASKS = {
    "cifar10": ("CIFAR10", _TRAIN_FLAG),
    "cifar100": ("CIFAR100", _TRAIN_FLAG),
    "aircraft": ("FGVCAircraft", _TRAINVAL),
    "flowers": ("Flowers102", _TRAIN),
    "food": ("Food101", _TRAIN),
    "pets": ("OxfordIIITPet", _TRAINVAL),
}


def _from_torchvision(name: str, root: Path, split: dict[str, Any]) -> Items:
    import torchvision

    loader = TORCHVISION_TASKS[name][0]
    try:
        dataset = getattr(torchvision.datasets, loader)(root, download=False, **split)
    except (RuntimeError, OSError) as error:
        raise AcclimateError(
            f"The task {name} is not in {root}. Fetch it with "
            f"torchvision.datasets.{loader}({str(root)!r}, download=True)."
        ) from error
    pixels, labels = np.empty((len(dataset), SHRUNK_SIDE, SHRUNK_SIDE, 3), np.uint8), []
    with track(f"Reading {name}", len(dataset)) as done:
        for place in range(len(dataset)):
            image, label = dataset[place]
            pixels[place] = images.conform(images.visible_pixels(image)[None], SHRUNK_SIDE, 3)[0]
            labels.append(label)
            done(place + 1)
    return read((pixels, labels), labelled=True)


def read_task(name: str, root: Path | None) -> tuple[Items, Items]:
    """Training and test items, from a folder with train/ and test/, or by torchvision's name."""
    for folder in (Path(name), *([root / name] if root else [])):
        if (folder / "train").is_dir():
            return read(folder / "train", labelled=True), read(folder / "test", labelled=True)
    if name not in TORCHVISION_TASKS or root is None:
        raise AcclimateError(
            f"--task takes a folder that holds train/ and test/, or with --root one of "
            f"{', '.join(TORCHVISION_TASKS)}. {name!r} is neither."
        )
    train, test = (_from_torchvision(name, root, split) for split in TORCHVISION_TASKS[name][1])
    return train, test
