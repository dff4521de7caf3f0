"""Time per item and peak memory at the usual size and at ten times that, on synthetic data."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from pyarrow import csv
from suites import acclimate, header, row

IMAGES, ROWS, COLUMNS, CLASSES = 20_000, 100_000, 32, 10


def write_images(folder, count, seed):
    """Noisy copies of ten patterns. Past the first 5,000, files are links: writing is not under
    test.
    """
    patterns = np.kron(
        np.random.default_rng(0).integers(0, 150, (CLASSES, 4, 4, 3)), np.ones((1, 8, 8, 1))
    )
    generator = np.random.default_rng(seed)
    for number in range(count):
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= 5000:
            os.link(path.with_stem(str(number % 5000)), path)
        else:
            pixels = patterns[number % CLASSES] + generator.integers(0, 60, (32, 32, 3)) + 20 * seed
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def write_table(path, count, seed):
    generator, labels = np.random.default_rng(seed), np.arange(count) % CLASSES
    rows = np.random.default_rng(0).normal(size=(CLASSES, COLUMNS))[labels] + generator.normal(
        seed, 1, (count, COLUMNS)
    )
    frame = pd.DataFrame(rows.round(3)).add_prefix("x").assign(label=labels)
    csv.write_csv(pa.Table.from_pandas(frame), path.with_suffix(".csv"))
    return path.with_suffix(".csv")


header("Data", "Target items", "adapt, µs an item", "Peak GB", "predict, µs an item", "Peak GB")
for kind, write, usual, options in (
    ("images", write_images, IMAGES, ["--recipe", "stoc", "--set", "steps=10", "--set", "depth=1"]),
    ("table", write_table, ROWS, []),
):
    for count in (usual, 10 * usual):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            source, target = (
                write(root / "source", count // 10, 0),
                write(root / "target", count, 1),
            )
            costs = (
                acclimate("adapt", source, target, "--out", root / "run", *options),
                acclimate("predict", root / "run", target, "--out", root / "predictions.csv"),
            )
        row(
            kind,
            count,
            *(cell for _, seconds, peak in costs for cell in (round(1e6 * seconds / count), peak)),
        )
