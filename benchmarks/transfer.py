"""The second paper's four cells, from CIFAR-10 to five new tasks, with all labels and with few."""

import numpy as np
import pandas as pd
from saved import Table, gain, save
from suites import acclimate, assignments, parser

from acclimate.research.robust_transfer import LABELS, gains_of

HALVED = ["office/amazon", "pacs/photo", "pacs/art_painting", "wild/images/aerial_scenes/rsscn"]
STEPS = {900: 3600, 0: 1250}
"""For each amount of pseudo-labels: about what `pseudo-robust` and `robust` take by default."""
SHOTS = ["20", "10", "5"]
CELLS = [(0, "plain"), (0, "adversarial"), (900, "plain"), (900, "adversarial")]
GAINS = {
    "Pseudo-labels": "plain +900% over plain +0%",
    "Adversarial training": "adversarial +0% over plain +0%",
    "Adversarial training, given pseudo-labels": "adversarial +900% over plain +900%",
    "Both together": "adversarial +900% over plain +0%",
}


def write(accuracies, gains):
    cells = [f"{training.title()}, +{percent}%" for percent, training in CELLS]
    tables = [
        Table("Accuracy", ["New task", *cells], accuracies),
        Table("Gains, bold where the interval excludes zero", ["Labels per class", *GAINS], gains),
    ]
    save("transfer", tables)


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


def rows_of(results):
    """Of the two tables."""

    def means(name, part):
        found = 100 * part.groupby(["pseudo-labels %", "training"])["accuracy"].mean()
        return [name, *map(float, found[CELLS])]

    parts = dict(list(results.groupby(LABELS)))
    accuracies = [means(*task) for task in parts["all"].groupby("task", sort=False)]
    accuracies += [
        means(f"Mean, {labels} labels per class", parts[labels]) for labels in ("all", *SHOTS)
    ]
    found = gains_of(results).set_index([LABELS, "comparison"])[["gain", "95% interval"]]
    return accuracies, [
        [labels, *(gain(*found.loc[labels, name]) for name in GAINS.values())]
        for labels in ("all", *SHOTS)
    ]


def main():
    options = parser(__doc__).parse_args()
    data, out = options.data, options.out / "transfer"
    tasks = [halved(data / name, out / "tasks" / name.rpartition("/")[2]) for name in HALVED]
    command = ["benchmark", "robust-transfer", "--source", data / "cifar10/train", "--seeds", 3]
    command += [word for task in (data / "cifar100", *tasks) for word in ("--task", task)]
    for percent, steps in STEPS.items():
        keys = assignments(**{"teacher.steps": 1800, "train.steps": steps, "epsilon": 0.5})
        grid = ["--percents", percent, "--shots", ",".join(SHOTS), "--out", out / str(percent)]
        acclimate(*command, *keys, *grid)
    parts = [pd.read_csv(out / f"{percent}/results.csv", dtype={LABELS: str}) for percent in STEPS]
    write(*rows_of(pd.concat(parts, ignore_index=True)))


if __name__ == "__main__":
    main()
