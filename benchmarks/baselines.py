"""The first paper's four methods beside the standard baselines, with trained networks."""

import os
import re
import shutil

import numpy as np
import pandas as pd
from draws import each_in_parallel, labels_of, write_part
from saved import DOCS, Table, gain, save
from suites import acclimate, assignments, is_standard, parser

SHIFTS = {
    "MNIST-M": ("digits/mnist_train.npz", "digits/mnistm_train.npz"),
    "Signs": ("wild/images/traffic_signs/germany", "wild/images/traffic_signs/belgium"),
    "Aerial": ("wild/images/aerial_scenes/merced", "wild/images/aerial_scenes/rsscn"),
    "Paintings": ("pacs/photo", "pacs/art_painting"),
}
RECIPES = ["erm", "dann", "cdan", "coral", "noisy-student", "tent", "shot", "my_methods:MMD"]
RECIPES += ["st", "cl", "stoc"]
SHORTENED = [name.rpartition(":")[2] for name in RECIPES if name not in ("tent", "shot")]
SMALL = assignments(**{"depth": 1, "pretrain.method": "simclr"})
SMALL += assignments(**{f"{name}.steps": 600 for name in [*SHORTENED, "source"]})


def compared(job):
    """Run the command on one shift, and return its table and its gains."""
    name, options = job
    source, target = (options.data / part for part in SHIFTS[name])
    place = options.out / "baselines"
    order = np.random.default_rng(0).permutation(len(labels_of(target)))
    test, pool = (place / f"{name}-{part}{target.suffix}" for part in ("test", "target"))
    for path, positions in zip((test, pool), np.split(order, [len(order) // 3]), strict=True):
        write_part(target, np.sort(positions), path)
    arguments = "--recipes", ",".join(RECIPES), "--views", "paper", *(options.set or SMALL)
    inputs = source, pool, "--test", test, "--image-size", options.image_size
    paths = os.pathsep.join(filter(None, [str(place), os.environ.get("PYTHONPATH")]))
    acclimate(
        "compare", *inputs, *arguments, "--out", place / name, environment={"PYTHONPATH": paths}
    )
    return [
        pd.read_csv(place / name / f"{part}.csv", dtype=str, index_col=0)
        for part in ("table", "gains")
    ]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--workers", type=int, default=2)
    arguments.add_argument("--image-size", type=int, default=32)
    arguments.add_argument(
        "--set", action="append", type="--set={}".format, help="in place of the small settings"
    )
    options = arguments.parse_args()
    (place := options.out / "baselines").mkdir(parents=True, exist_ok=True)
    guide = (DOCS / "guides" / "research.md").read_text("utf-8")
    (place / "my_methods.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    found = each_in_parallel(compared, [(name, options) for name in SHIFTS], options.workers)

    names = list(found[0][0].index)
    scores = [[name, *(table["accuracy"][name] for table, _ in found)] for name in names]
    pairs = [f"{name} over erm" for name in names[1:]] + ["stoc over st", "stoc over cl"]
    gains = [
        [pair, *(gain(*part.loc[pair, ["gain", "95% interval"]]) for _, part in found)]
        for pair in pairs
    ]
    tables = [
        Table("Accuracy", ["Recipe", *SHIFTS], scores),
        Table("Gains, bold where the interval excludes zero", ["Comparison", *SHIFTS], gains),
    ]
    if is_whole := is_standard(arguments, options):
        shutil.copy(place / "MNIST-M" / "curves.png", DOCS / "figures" / "curves-mnistm.png")
    save("baselines", tables, is_whole)


if __name__ == "__main__":
    main()
