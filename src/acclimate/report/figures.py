"""The report's pictures. They hold no user's text, which belongs in the page as text."""

import io
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from acclimate.report.html import data_uri
from acclimate.report.layout import map_points
from acclimate.verdict.evidence import Evidence, Sight

MAP_POINTS = 200
SOURCE_COLOUR, TARGET_COLOUR = "#8a94a6", "#e8590c"
CURVES = {"source_accuracy": "labelled items right", "pseudo_label_use": "pseudo-labels used"}


def class_colour(number: int) -> str:
    return to_hex(colormaps["tab20"](2 * number % 20 + number // 10 % 2))


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return data_uri(buffer.getvalue(), "image/png")


def feature_maps(evidence: Evidence, aligned: bool) -> str:
    """With `aligned`, adapting left the encoder alone and removed each domain's own mean."""
    source = np.random.default_rng(0).permutation(len(evidence.source_labels))[:MAP_POINTS]

    def draw(axes: Any, sight: Sight, title: str, centred: bool) -> None:
        parts = [sight.source[source], sight.target[:MAP_POINTS]]
        xy = map_points(np.concatenate([part - centred * part.mean(0) for part in parts]))
        known, unknown = xy[: len(source)], xy[len(source) :]
        axes[0].scatter(*known.T, s=12, c=SOURCE_COLOUR, linewidths=0, label="source")
        axes[0].scatter(*unknown.T, s=12, c=TARGET_COLOUR, marker="^", linewidths=0, label="target")
        guesses = sight.probabilities[:MAP_POINTS].argmax(1)
        for points, labels, marker, alpha in (
            (known, evidence.source_labels[source], "o", 0.35),
            (unknown, guesses, "^", 1),
        ):
            colours = [class_colour(label) for label in labels]
            axes[1].scatter(*points.T, s=14, c=colours, marker=marker, alpha=alpha, linewidths=0)
        for axis, colouring in zip(axes, ("domain", "class"), strict=True):
            axis.set(title=f"{title}, by {colouring}", xticks=[], yticks=[])

    figure = Figure((8.4, 6.6))
    grid = figure.subplots(
        2,
        2,
        gridspec_kw={
            "left": 0.01,
            "right": 0.99,
            "top": 0.95,
            "bottom": 0.01,
            "wspace": 0.03,
            "hspace": 0.12,
        },
    )
    draw(grid[:, 0], evidence.baseline, "Before", False)
    draw(grid[:, 1], evidence.adapted, "After", aligned)
    grid[0, 0].legend(markerscale=1.8)
    return _embedded(figure)


def training_curves(records: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """A picture for each stage that took steps."""
    pictures = []
    for (stage, method), group in groupby(records, lambda r: (r["stage"], r["method"])):
        history = list(group)
        steps = [record["step"] for record in history]
        shares = {name: label for name, label in CURVES.items() if name in history[0]}
        figure = Figure((8.4, 2.2))
        margins = {"left": 0.08, "right": 0.99, "top": 0.95, "bottom": 0.21}
        loss, rates = figure.subplots(1, 2, gridspec_kw=margins)
        loss.plot(steps, [record["loss"] for record in history], ".-", color="#364fc7")
        loss.set(xlabel="step", ylabel="loss")
        for (name, label), colour in zip(
            shares.items(), (SOURCE_COLOUR, TARGET_COLOUR), strict=False
        ):
            rates.plot(steps, [record[name] for record in history], ".-", label=label, color=colour)
        rates.set(xlabel="step", ylim=(0, 1.03), visible=bool(shares))
        rates.yaxis.set_major_formatter(PercentFormatter(1))
        if shares:
            rates.legend()
        pictures.append({"stage": stage, "method": method, "picture": _embedded(figure)})
    return pictures
