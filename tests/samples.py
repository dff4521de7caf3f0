"""Small seeded data for the tests."""

import numpy as np
import pandas as pd
from PIL import Image

SHAPES = np.array(["bar", "box", "pillar"])
TINY = {"width": 4, "depth": 1, "batch_size": 8, "steps": 4}


def flags(overrides):
    return [f"--set={key}={str(value).lower()}" for key, value in overrides.items()]


def shape_images(count, seed=0, shifted=False, side=16):
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = generator.integers(0, 40, (count, side, side, 3)) + (60 if shifted else 0)
    for image, label in zip(images, labels, strict=True):
        height, width = np.array([(2, 10), (6, 6), (10, 2)][label]) * side // 16
        top, left = (side - np.array([height, width])) // 2 + generator.integers(-1, 2, 2)
        image[top : top + height, left : left + width] = (230, 190, 150)
    return images.astype(np.uint8), SHAPES[labels]


def write_folder(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{number:03}.png")
    return folder


def blobs(counts, shift=0.0, seed=0, features=12):
    """Gaussian classes; `shift` moves them all from class 0 towards class 1, and aside."""
    centres = np.random.default_rng(99).normal(0, 1.6, (len(counts), features))
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.repeat(np.arange(len(counts)), counts))
    direction = centres[1] - centres[0] + np.random.default_rng(98).normal(0, 1.5, features)
    return centres[labels] + generator.normal(
        size=(len(labels), features)
    ) + shift * direction, labels


def blob_tables(names=("cat", "dog", "eel", "fox")):
    frames = []
    for seed, shift in enumerate((0, 1)):
        rows, labels = blobs([50] * len(names), shift, seed)
        frame = pd.DataFrame(
            rows * 10.0 ** (np.arange(12) % 4), columns=[f"x{n}" for n in range(12)]
        )
        frames.append(frame.round(4).assign(label=np.array(names)[labels]))
    return frames


def prepared(method, overrides=None, table=False):
    """A recipe of one stage, with its domains and starting model."""
    from acclimate.modalities.reading import read_dataset
    from acclimate.pipeline.job import Job, resolve

    source, target = blob_tables() if table else (shape_images(48), shape_images(40, 1, True)[0])
    dataset = read_dataset(source, target)
    name, stage = (
        ("stoc", "pretrain") if method in ("swav", "simclr", "barlow") else ("st", "train")
    )
    keys = TINY | {"width": 16 if table else 4, f"{stage}.method": method} | (overrides or {})
    recipe, _, data, model = resolve(Job(dataset, name, keys))
    return recipe, data.domains, model
