"""acclimate compare with the paper's views and with ours, under three shifts and under none."""

import shutil

import numpy as np
import pandas as pd
from saved import DOCS, Table, gain, save
from suites import acclimate, assignments, parser

from acclimate.research.demo import demo_data

RECIPES = ["ERM", "ST", "CL", "STOC"]
VIEWS = {"paper": "the paper's views", "tuned": "acclimate's views"}
GAINS = ["ST over ERM", "CL over ERM", "STOC over ST", "STOC over CL"]
SMALL = assignments(**{"depth": 1, "pretrain.method": "simclr"})  # The paper's method at 32 px.
SHORT = ["--seeds", 5, *assignments(steps=400)]


def write(accuracies, gains, probes, ablation):
    probed = ["Recipe", "Source probe", "Oracle probe"]
    tables = [
        Table("Accuracy", ["Data, views", *RECIPES], accuracies),
        Table("Gains, bold where the interval excludes zero", ["Data, views", *GAINS], gains),
        Table("Probes on the demo's digits, with the paper's views", probed, probes),
        Table(
            "Pretraining on the source alone, on the demo's digits",
            ["Recipe", "Accuracy", "Gain from also pretraining on the target"],
            ablation,
        ),
    ]
    save("comparisons", tables)


def studies(data, out):
    """Each one's name, views and arguments."""
    small, mnist = out / "small_digits.npz", out / "mnist_5k.npz"
    for path, items in zip((small, mnist), demo_data(), strict=True):
        np.savez(path, images=items.content, labels=items.labels.astype(str))
    digits = [
        data / f"digits/{name}.npz" for name in ("mnist_train", "mnistm_train", "mnistm_test")
    ]
    right, left = (data / f"wild/signals/activity_positions/{x}_arm.npz" for x in ("right", "left"))
    shifts = {
        "Demo": [small, mnist, "--test", mnist, *SMALL],
        "MNIST-M": [*digits[:2], "--test", digits[2], *SMALL],
        "Series": [right, left, "--test", left, *assignments(local_crops=0)],
    }
    for name, arguments in shifts.items():
        yield name, "paper", [*arguments, *SHORT, *["--ablation", "--probes"] * (name == "Demo")]
        yield name, "tuned", [*arguments, *SHORT]
    pool, longer = data / "cifar10/train", ["--seeds", 3, *assignments(steps=800)]
    few = ["--test", data / "cifar10/test", "--label-fraction", 0.1]
    yield "CIFAR-10", "tuned", [pool, pool, *few, *SMALL, *longer]


def tables_of(folder):
    """Each recipe's scores, and each comparison's gain."""
    gains = pd.read_csv(folder / "gains.csv", dtype=str, index_col="comparison")
    scores = pd.read_csv(folder / "table.csv", dtype=str, index_col="recipe")
    return scores, {name: gain(row["gain"], row["95% interval"]) for name, row in gains.iterrows()}


def main():
    options = parser(__doc__).parse_args()
    out, found = options.out / "compare", {}
    out.mkdir(parents=True, exist_ok=True)
    for name, views, arguments in studies(options.data, out):
        acclimate("compare", *arguments, "--views", views, "--out", out / f"{name}-{views}")
        found[f"{name}, {VIEWS[views]}"] = tables_of(out / f"{name}-{views}")
    shutil.copy(out / "MNIST-M-paper" / "figure.png", DOCS / "figures" / "compare-mnistm.png")
    demo, added = found[f"Demo, {VIEWS['paper']}"]
    write(
        [[name, *scores["accuracy"][RECIPES]] for name, (scores, _) in found.items()],
        [[name, *map(gains.get, GAINS)] for name, (_, gains) in found.items()],
        demo[["source probe", "oracle probe"]].reset_index().to_numpy().tolist(),
        [
            [x, demo["accuracy"][f"{x} (source only)"], added[f"{x} over {x} (source only)"]]
            for x in ("CL", "STOC")
        ],
    )


if __name__ == "__main__":
    main()
