"""Robust training on 2,000 CIFAR-10 labels and 18,000 unlabelled, and which layer to transfer."""

import json
import time

import numpy as np
import torch
from suites import acclimate, assignments, header, parser, row, timed_adapt

from acclimate import load
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.pixels import load_pixels
from acclimate.modalities.reading import read
from acclimate.predicting.robustness import ATTACK_RESTARTS, ATTACK_STEPS, robust_accuracy
from acclimate.research.cells import split_labelled

EPSILON = 0.5
ATTACKED = 500
GRID_STEPS = 700
# One step is enough to reach the edge of so small a ball.
GENTLE = [*assignments(epsilon=0.1, attack_steps=1), "--seeds", 2, "--percents", 0]
GRIDS = {"last-layer": GENTLE, "grid-features": [*GENTLE, *assignments(grid_features="true")]}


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

    model, items = load(run).module, read(test, labelled=True)
    items = items.select(np.random.default_rng(0).permutation(len(items))[:ATTACKED])
    images = model.to_inputs(load_pixels(items, model.layout)[0])
    labels = torch.tensor([model.classes.index(name) for name in items.labels])
    header("Attack", "Ours", "Seconds", "torchattacks", "Seconds")
    for norm, epsilon, peer in (
        ("l2", EPSILON, torchattacks.PGDL2),
        ("linf", 4 / 255, torchattacks.PGD),
    ):
        began = time.monotonic()
        ours = robust_accuracy(model, items, norm, epsilon)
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
        row(
            f"{norm}, {epsilon:.3f}",
            100 * ours,
            middle - began,
            100 * theirs,
            time.monotonic() - middle,
        )


def main():
    arguments = parser(__doc__)
    parts = ["recipe", "attack", *GRIDS]
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = arguments.parse_args()
    cifar10, out = arguments.data / "cifar10", arguments.out / "robust"
    if "recipe" in arguments.only:
        labelled, pool = write_split(cifar10 / "train", out)
        options = ["--recipe", "pseudo-robust", "--set", f"epsilon={EPSILON}"]
        seconds, memory, _ = timed_adapt(out / "run", labelled, pool, *options)
        attack = ["--attack", "l2", "--epsilon", EPSILON, "--json"]
        header("Network", "Clean", "Under attack")
        for name, which in (("The teacher", "baseline"), ("pseudo-robust", "adapted")):
            output = acclimate("evaluate", out / "run", cifar10 / "test", "--model", which, *attack)
            scores = json.loads(output[0])
            row(name, 100 * scores["accuracy"], 100 * scores["robust_accuracy"])
        print(f"\nTraining both: {seconds:.0f} s, {memory:.1f} GB", flush=True)
    if "attack" in arguments.only:
        compare_attacks(out / "run", cifar10 / "test")
    command = ["benchmark", "robust-transfer"]
    command += ["--source", cifar10 / "train", "--task", arguments.data / "cifar100"]
    for name in (name for name in arguments.only if name in GRIDS):
        options = [*assignments(steps=GRID_STEPS), *GRIDS[name], "--out", out / name]
        output, seconds, memory = acclimate(*command, *options)
        print(f"\n{name}: {seconds:.0f} s, {memory:.1f} GB\n{output}", flush=True)


if __name__ == "__main__":
    main()
