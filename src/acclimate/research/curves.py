"""Target accuracy during training. It reads the test labels, so it is an oracle's view."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from acclimate.data.domains import Labelled, class_numbers
from acclimate.data.items import Items, blocks
from acclimate.files import atomic_path
from acclimate.modalities.reading import modality_of
from acclimate.models.networks.network import Network, evaluating
from acclimate.store.run import Record
from acclimate.training.recipe import Recipe
from acclimate.training.stage import Training

ORACLE, WATCHED_ITEMS = "oracle_accuracy", 1000


@dataclass(frozen=True)
class Oracle:
    """Scores a network on a fixed sample of the test items."""

    test: Items
    _prepared: dict[str, Labelled] = field(default_factory=dict)

    def __call__(self, network: Network) -> Record:
        layout = network.layout
        if repr(layout) not in self._prepared:
            chosen = np.sort(np.argsort(self.test.keys, kind="stable")[:WATCHED_ITEMS])
            found = modality_of(layout.kind).prepare(self.test.select(chosen), layout)
            truth = class_numbers(found.items.known_labels, network.classes)
            self._prepared[repr(layout)] = Labelled(found.pool, truth, 0 * truth)
        sample = self._prepared[repr(layout)]
        parts = map(sample.pool.take, blocks(len(sample), layout.batch_size(network.device)))
        with torch.no_grad(), evaluating(network):
            guesses = torch.cat([network(network.to_inputs(part)).argmax(1) for part in parts])
        return {ORACLE: float(np.mean(guesses.numpy(force=True) == sample.labels))}


def curve(records: list[Record], recipe: Recipe) -> list[tuple[int, float]]:
    """Return a run's steps and accuracies. The steps of each stage count on from the last's."""
    stages: list[list[Record]] = []
    for record in records:
        last = stages[-1][-1] if stages else None
        if not last or record["step"] <= last["step"] or record["stage"] != last["stage"]:
            stages.append([])
        stages[-1].append(record)
    points, done = [], 0
    # The source-only model's stages are logged first.
    for history in stages[len(stages) - sum(isinstance(s, Training) for s in recipe.stages) :]:
        points += [(done + one["step"], one[ORACLE]) for one in history if ORACLE in one]
        done += history[-1]["step"]
    return points


def draw_curves(curves: pd.DataFrame, results: pd.DataFrame, path: Path) -> None:
    """Draw each recipe's mean and range over the seeds. One that takes no steps is a level line."""
    figure = Figure((9, 5), layout="constrained")
    axes, colours = figure.subplots(), colormaps["tab10"]
    finals = 100 * results.groupby("recipe", sort=False)["accuracy"].mean()
    for place, (name, final) in enumerate(finals.items()):
        style: dict[str, Any] = {"color": colours(place % 10), "label": f"{name}: {final:.1f}"}
        scores = (100 * curves[ORACLE])[curves["recipe"] == name].groupby(curves["step"])
        if not scores.ngroups:
            axes.axhline(final, linestyle=":", **style)
            continue
        # Earlier recipes lie on top, since a later one may begin with the same stage.
        axes.plot(scores.mean(), ".-" if place < 10 else ".--", zorder=3 + 1 / (1 + place), **style)
        band = scores.mean().index, scores.min(), scores.max()
        axes.fill_between(*band, color=style["color"], alpha=0.1, linewidth=0)
    axes.set_title("An oracle's view: it reads the test labels, and nothing is selected on it")
    axes.set(xlabel="Steps, pretraining included", xlim=(0, None))
    axes.set_ylabel("Target accuracy (%): mean and range over the seeds")
    axes.grid(alpha=0.3)
    figure.legend(title="Final accuracy", loc="outside right upper")
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)
