"""How near the time that the plan announces for a table is to the time that `adapt` takes."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import saved
from suites import acclimate

from acclimate import check

SHAPES = [
    (300, 10, 2, 0),
    (5_000, 20, 0, 0),
    (5_000, 100, 10, 0),
    (2_000, 1_000, 3, 0),
    (20_000, 50, 25, 0),
    (50_000, 200, 2, 0),
    (50_000, 200, 0, 0),
    (300_000, 20, 4, 0),
    (10_000, 30, 100, 0),
    (5_000, 100, 6, 8),
    (30_000, 40, 2, 20),
    (30_000, 40, 0, 20),
]
"""Rows in each domain, columns, classes (0 for a number) and sites."""


def tables(rows, columns, classes, sites):
    """Overlapping clusters, and a target in which every column has moved a little."""
    draw = np.random.default_rng(0)
    centres = draw.normal(size=(classes or 8, columns)) * 4 / columns**0.5
    for offset in (0, 0.5):
        cluster, site = draw.integers(len(centres), size=rows), draw.integers(sites or 1, size=rows)
        values = (
            centres[cluster] + draw.normal(size=(rows, columns)) + offset + 0.05 * site[:, None]
        )
        labels = cluster if classes else np.sin(values[:, 0]) + cluster + draw.normal(size=rows)
        frame = pd.DataFrame(values.round(3)).add_prefix("x")
        frame = frame.assign(site=site) if sites and not offset else frame
        yield frame if offset else frame.assign(label=labels)


def timed(shape):
    """The announced seconds, and those that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("source.csv", "target.csv")]
        for path, frame in zip(files, tables(*shape), strict=True):
            frame.to_csv(path, index=False)
        group = "site" if shape[-1] else None
        flags = ["--group-column", group] if group else []
        seconds = acclimate("adapt", *files, "--out", Path(folder, "run"), *flags)[1]
        return check(*files, group_column=group)["seconds"], seconds


def main():
    rows = []
    for shape in SHAPES:
        announced, taken = timed(shape)
        rows.append([*(f"{n:,}" if n else "" for n in shape), f"{announced:.0f}", f"{taken:.0f}"])
    headers = ["Rows", "Columns", "Classes", "Sites", "Announced, s", "Taken, s"]
    saved.save("plan_times", [saved.Table("Tables", headers, rows)])


if __name__ == "__main__":
    main()
