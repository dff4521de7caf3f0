"""The second paper's four cells, from CIFAR-10 to five new tasks, with all labels and with few."""

import numpy as np
import pandas as pd
from suites import acclimate, assignments, header, parser, row

from acclimate.research.robust_transfer import LABELS, gains_of

HALVED = ["office/amazon", "pacs/photo", "pacs/art_painting", "wild/images/aerial_scenes/rsscn"]
STEPS = {900: 3600, 0: 1250}
"""For each amount of pseudo-labels: about what `pseudo-robust` and `robust` take by default."""


def halved(folder, out):
    """Links to a random half of each class in train/, and to the other in test/."""
    for group in sorted(folder.iterdir()):
        for number, path in enumerate(
            np.random.default_rng(0).permutation(sorted(group.iterdir()))
        ):
            link = out / ("train", "test")[number % 2] / group.name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(path.resolve())
    return out


arguments = parser(__doc__)
arguments.add_argument("--seeds", type=int, default=3)
arguments = arguments.parse_args()
data, out = arguments.data, arguments.out / "transfer"
tasks = [halved(data / name, out / "tasks" / name.rpartition("/")[2]) for name in HALVED]
command = ["benchmark", "robust-transfer", "--source", data / "cifar10/train", "--shots", "5,10,20"]
command += [word for task in (data / "cifar100", *tasks) for word in ("--task", task)]
for percent, steps in STEPS.items():
    keys = assignments(**{"teacher.steps": 1800, "train.steps": steps, "epsilon": 0.5})
    grid = ["--percents", percent, "--seeds", arguments.seeds, "--out", out / str(percent)]
    acclimate(*command, *keys, *grid)

results = pd.concat([pd.read_csv(out / str(p) / "results.csv") for p in STEPS], ignore_index=True)
cells = ["pseudo-labels %", "training"]
for table in (
    100 * results.pivot_table("accuracy", LABELS, cells),
    100 * results[results[LABELS] == "all"].pivot_table("accuracy", "task", cells),
    gains_of(results).set_index(LABELS),
):
    header(table.index.name, *map(str, table.columns))
    for name, values in table.iterrows():
        row(name, *values)
