"""Time per item and peak memory at the usual size and at ten times that, on synthetic data."""

import io
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from pyarrow import csv
from suites import header, row

IMAGES, ROWS, COLUMNS, CLASSES, PICTURES = 20_000, 100_000, 32, 10, 2000
PHASES = ("scanning", "decoding", "neighbours", "verdict", "adapt", "predict")


def write_images(folder, count, seed):
    """Noisy copies of ten patterns. The pictures recur, but bytes after each make its file new."""
    patterns = np.random.default_rng(0).integers(0, 150, (CLASSES, 4, 4, 3))
    patterns, generator = np.kron(patterns, np.ones((1, 8, 8, 1))), np.random.default_rng(seed)
    pictures = [io.BytesIO() for _ in range(PICTURES)]
    for number, picture in enumerate(pictures):
        pixels = patterns[number % CLASSES] + generator.integers(0, 60, (32, 32, 3)) + 20 * seed
        Image.fromarray(pixels.astype(np.uint8)).save(picture, "jpeg")
        (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        content = pictures[number % PICTURES].getvalue() + str(number).encode()
        (folder / str(number % CLASSES) / f"{number}.jpg").write_bytes(content)
    return folder


def write_table(path, count, seed):
    generator, labels = np.random.default_rng(seed), np.arange(count) % CLASSES
    centres = np.random.default_rng(0).normal(size=(CLASSES, COLUMNS))
    rows = centres[labels] + generator.normal(seed, 1, (count, COLUMNS))
    frame = pd.DataFrame(rows.round(3)).add_prefix("x").assign(label=labels)
    csv.write_csv(pa.Table.from_pandas(frame), path.with_suffix(".csv"))
    return path.with_suffix(".csv")


def measure(source, target, run, options):
    """Seconds in each phase, and peak GB. It runs in a process of its own."""
    from acclimate import api
    from acclimate.data import task
    from acclimate.engine import hardware
    from acclimate.geometry import neighbours
    from acclimate.modalities import reading
    from acclimate.modalities.base import Modality
    from acclimate.pipeline import fit
    from acclimate.runtime.progress import silenced

    seconds = Counter()

    def timed(phase, function):
        def wrapper(*arguments, **keywords):
            began = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[phase] += time.perf_counter() - began
            return result

        return wrapper

    for phase, owner, name in (
        ("scanning", reading, "read"),
        ("scanning", task.Task, "fingerprints"),
        ("decoding", Modality, "prepare"),
        ("neighbours", neighbours, "nearest"),
        ("verdict", fit._Witness, "second_opinion"),
        ("verdict", fit, "judge"),
    ):
        setattr(owner, name, timed(phase, getattr(owner, name)))
    hardware.tune_process()
    classifier = timed("adapt", api.adapt)(source, target, run, quiet=True, **options)
    with silenced():
        timed("predict", classifier.predict)(target)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # As the command does.
    short = {"recipe": "stoc", "overrides": {"steps": 10, "depth": 1}}
    header("Target, µs an item", *PHASES, "Peak GB")
    kinds = {"rows": (write_table, ROWS, {}), "images": (write_images, IMAGES, short)}
    for kind in sys.argv[1:] or kinds:
        write, usual, options = kinds[kind]
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                root, os.environ["ACCLIMATE_CACHE"] = Path(scratch), f"{scratch}/cache"
                data = write(root / "source", count // 10, 0), write(root / "target", count, 1)
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    seconds, peak = process.submit(measure, *data, root / "run", options).result()
            row(f"{count:,} {kind}", *(1e6 * seconds[phase] / count for phase in PHASES), peak)


if __name__ == "__main__":
    main()
