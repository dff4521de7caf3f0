"""Robust training on 2,000 CIFAR-10 labels and 18,000 unlabelled, and which layer to transfer."""

import json
import time

import numpy as np
import pandas as pd
import torch
from saved import Table, save
from suites import acclimate, assignments, parser, timed_adapt

from acclimate import load
from acclimate.modalities.images.formats import ImageFormat, load_pixels
from acclimate.modalities.reading import read
from acclimate.research.experiment import split_labelled

EPSILON = 0.5
ATTACKED = 500
ATTACK_STEPS, ATTACK_RESTARTS = 20, 2
"""As in `is_robust`, so that the peer gets as many."""
GRID_STEPS = 700
# One step is enough to reach the edge of so small a ball.
GENTLE = [*assignments(epsilon=0.1, attack_steps=1), "--seeds", 2, "--percents", 0]
GRIDS = {"last-layer": GENTLE, "grid-features": [*GENTLE, *assignments(grid_features="true")]}


def write(networks, attacks, layers):
    attacked = ["Attack", "acclimate", "Seconds", "torchattacks", "Seconds"]
    tables = [
        Table("Accuracy", ["Network", "Clean", "Under attack"], networks),
        Table("Accuracy left by each attack: lower is stronger", attacked, attacks),
        Table(
            "Accuracy on CIFAR-100, by the layer that gives the features",
            ["The last layer", "The last convolution"],
            [layers],
        ),
    ]
    save("robust", tables)


def write_split(folder, out):
    """The grid's own split of the source, as files for the command."""
    paths = out / "labelled.npz", out / "pool.npz"
    out.mkdir(parents=True, exist_ok=True)
    for path, items in zip(
        paths, split_labelled(read(folder, labelled=True), 0.1, "labels"), strict=True
    ):
        arrays = {"images": load_pixels(items, ImageFormat(size=32, channels=3))[0]}
        np.savez(
            path, **arrays, **({"labels": items.labels.astype(str)} if path == paths[0] else {})
        )
    return paths


class RowMajorGradients(torch.nn.Module):
    """torchattacks cannot take the channels-last gradients that our models give."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, images):
        return self.model(images.flatten().view_as(images))


def compare_attacks(run, test):
    """Both get the same steps and the same number of attempts, on the same images."""
    import torchattacks

    predictor, items = load(run), read(test, labelled=True)
    model = predictor.module
    items = items.select(np.random.default_rng(0).permutation(len(items))[:ATTACKED])
    images = model.to_inputs(load_pixels(items, model.layout)[0])
    labels = torch.tensor([model.classes.index(name) for name in items.labels])
    for norm, epsilon, peer in (
        ("l2", EPSILON, torchattacks.PGDL2),
        ("linf", 4 / 255, torchattacks.PGD),
    ):
        began = time.monotonic()
        ours = predictor.evaluate(items, attack=norm, epsilon=epsilon)["robust_accuracy"]
        middle = time.monotonic()
        attack = peer(
            RowMajorGradients(model),
            eps=epsilon,
            alpha=2.5 * epsilon / ATTACK_STEPS,
            steps=ATTACK_STEPS,
        )
        holds = torch.ones(len(labels), dtype=torch.bool)
        for part in torch.arange(len(labels)).split(250) * (1 + ATTACK_RESTARTS):
            holds[part] &= model(attack(images[part], labels[part])).argmax(1) == labels[part]
        theirs = float(holds.float().mean())
        ended = time.monotonic()
        yield [f"{norm} at {epsilon:.3f}", 100 * ours, middle - began, 100 * theirs, ended - middle]


def attacked(run, test):
    attack = ["--attack", "l2", "--epsilon", EPSILON, "--json"]
    for name, which in (("The teacher", "baseline"), ("`pseudo-robust`", "adapted")):
        scores = json.loads(acclimate("evaluate", run, test, "--model", which, *attack)[0])
        yield [name, 100 * scores["accuracy"], 100 * scores["robust_accuracy"]]


def transferred(data, out):
    command = ["benchmark", "robust-transfer", *assignments(steps=GRID_STEPS)]
    command += ["--source", data / "cifar10/train", "--task", data / "cifar100"]
    for name, options in GRIDS.items():
        acclimate(*command, *options, "--out", out / name)
        results = pd.read_csv(out / name / "results.csv")
        yield 100 * float(results["accuracy"][results["training"] == "plain"].mean())


def main():
    options = parser(__doc__).parse_args()
    data, out = options.data, options.out / "robust"
    run, test = out / "run", data / "cifar10/test"
    recipe = ["--recipe", "pseudo-robust", *assignments(epsilon=EPSILON)]
    timed_adapt(run, *write_split(data / "cifar10/train", out), *recipe)
    write(list(attacked(run, test)), list(compare_attacks(run, test)), list(transferred(data, out)))


if __name__ == "__main__":
    main()
