"""The report's pictures. They hold no user's text, which belongs in the page as text."""

import io
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from acclimate.report.html import class_colour, data_uri
from acclimate.selection.verdict import Comparison, ModelOutputs

MAP_POINTS = 120
"""Of each domain."""
PERPLEXITY = 12
SOURCE_COLOUR, TARGET_COLOUR, LINE_COLOUR = "#8a94a6", "#e8590c", "#364fc7"
CURVES = {
    "source_accuracy": ("labelled items right", SOURCE_COLOUR),
    "pseudo_label_use": ("pseudo-labels used", TARGET_COLOUR),
}


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return data_uri(buffer.getvalue(), "image/png")


def _map_points(points: np.ndarray) -> np.ndarray:
    """Place (N, D) points in two dimensions, keeping near neighbours together."""
    from sklearn.manifold import TSNE

    points = (points - points.mean(0)) / (points.std(0) + 1e-9)
    if len(points) <= PERPLEXITY or points.shape[1] <= 2 or not np.ptp(points, axis=0).any():
        return np.pad(points, ((0, 0), (0, 1)))[:, :2]
    # The fewest and roughest steps that it allows, since every run waits for two of these maps.
    # All 250 are in the early phase, so any exaggeration would leave each cluster as one dot.
    quick = {"max_iter": 250, "early_exaggeration": 1, "angle": 0.9}
    metric = "cosine" if points.shape[1] > 8 else "euclidean"
    return TSNE(perplexity=PERPLEXITY, metric=metric, random_state=0, **quick).fit_transform(points)


def feature_maps(comparison: Comparison, aligned: bool) -> str:
    """Draw both domains' features before and after adapting, by domain and by class.

    With `aligned`, adapting left the encoder alone and removed each domain's own mean.
    """
    source = np.random.default_rng(0).permutation(len(comparison.source_labels))[:MAP_POINTS]

    def draw(axes: Any, outputs: ModelOutputs, title: str, centred: bool) -> None:
        parts = [outputs.source[source], outputs.target[:MAP_POINTS]]
        xy = _map_points(np.concatenate([part - centred * part.mean(0) for part in parts]))
        known, unknown = xy[: len(source)], xy[len(source) :]
        axes[0].scatter(*known.T, s=12, c=SOURCE_COLOUR, linewidths=0, label="source")
        axes[0].scatter(*unknown.T, s=12, c=TARGET_COLOUR, marker="^", linewidths=0, label="target")
        guesses = outputs.probabilities[:MAP_POINTS].argmax(1)
        for points, labels, marker, alpha in (
            (known, comparison.source_labels[source], "o", 0.35),
            (unknown, guesses, "^", 1),
        ):
            colours = [class_colour(label) for label in labels]
            axes[1].scatter(*points.T, s=14, c=colours, marker=marker, alpha=alpha, linewidths=0)
        for axis, colouring in zip(axes, ("domain", "class"), strict=True):
            axis.set(title=f"{title}, by {colouring}", xticks=[], yticks=[])

    figure = Figure((8.4, 6.6))
    figure.subplots_adjust(0.01, 0.01, 0.99, 0.95, wspace=0.03, hspace=0.12)
    grid = figure.subplots(2, 2)
    draw(grid[:, 0], comparison.baseline, "Before", False)
    draw(grid[:, 1], comparison.adapted, "After", aligned)
    grid[0, 0].legend(markerscale=1.8)
    return _embedded(figure)


def training_curves(records: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """Draw a picture for each stage that took steps."""
    pictures = []
    for (stage, method), group in groupby(records, lambda r: (r["stage"], r["method"])):
        history = list(group)
        steps = [record["step"] for record in history]
        shares = {name: style for name, style in CURVES.items() if name in history[0]}
        figure = Figure((8.4, 2.2))
        margins = {"left": 0.08, "right": 0.99, "top": 0.95, "bottom": 0.21}
        loss, rates = figure.subplots(1, 2, gridspec_kw=margins)
        loss.plot(steps, [record["loss"] for record in history], ".-", color=LINE_COLOUR)
        loss.set(xlabel="step", ylabel="loss")
        for name, (label, colour) in shares.items():
            rates.plot(steps, [record[name] for record in history], ".-", label=label, color=colour)
        rates.set(xlabel="step", ylim=(0, 1.03), visible=bool(shares))
        rates.yaxis.set_major_formatter(PercentFormatter(1))
        if shares:
            rates.legend()
        pictures.append({"stage": stage, "method": method, "picture": _embedded(figure)})
    return pictures


def finding_plot(scores: dict[str, Any]) -> str | None:
    """Draw the positive class's precision-recall curve and calibration, if `scores` has one."""
    if not (curves := scores.get("curves")):
        return None
    figure = Figure((8.4, 3.4))
    margins = {"left": 0.09, "right": 0.98, "top": 0.97, "bottom": 0.14, "wspace": 0.28}
    trade, calibration = figure.subplots(1, 2, gridspec_kw=margins)
    points, bins = curves["precision_recall"], curves["calibration"]
    recall, precision = ([point[key] for point in points] for key in ("recall", "precision"))
    trade.step([0, *recall], [precision[0], *precision], color=LINE_COLOUR)
    trade.axhline(curves["share"], color=SOURCE_COLOUR, linestyle=":")
    if scores["precision"] is not None:
        trade.scatter(scores["recall"], scores["precision"], 50, TARGET_COLOUR, zorder=3)
    trade.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.03))
    stated, real = ([part[key] for part in bins] for key in ("probability", "share"))
    top = min(1.02, 1.15 * max(*stated, *real))
    calibration.plot([0, top], [0, top], ":", color=SOURCE_COLOUR)
    calibration.plot(stated, real, "o-", color=LINE_COLOUR)
    calibration.set(xlabel="stated probability", ylabel="real share", xlim=(0, top), ylim=(0, top))
    for axis in (trade.xaxis, trade.yaxis, calibration.xaxis, calibration.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _embedded(figure)


# The pictures of a model's errors. They are separate, so that a narrow screen can stack them.

TAIL = 0.005
"""So many values at each end may lie beyond an axis, or one wild label would flatten the rest."""


def _axes(across: str, up: str) -> Any:
    margins = {"left": 0.22, "right": 0.96, "top": 0.93, "bottom": 0.16}
    axes = Figure((3.2, 3.0)).subplots(gridspec_kw=margins)
    axes.set(xlabel=across, ylabel=up)
    return axes


def _limits(*values: np.ndarray) -> tuple[float, float]:
    """Return limits for an axis that hold all but the extreme values."""
    low, high = np.quantile(np.concatenate(values), [TAIL, 1 - TAIL], method="nearest")
    margin = 0.06 * (high - low) or 1
    return low - margin, high + margin


def _scatter(axes: Any, across: np.ndarray, up: np.ndarray, is_held: np.ndarray) -> None:
    """Draw the points, marking those outside their interval.

    A point beyond the limits is drawn on the edge.
    """
    across, up = across.clip(*axes.get_xlim()), up.clip(*axes.get_ylim())
    for part, colour, marker in ((is_held, LINE_COLOUR, "o"), (~is_held, TARGET_COLOUR, "^")):
        style = {"marker": marker, "alpha": 0.55, "linewidths": 0, "clip_on": False}
        axes.scatter(across[part], up[part], 14, colour, **style)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4))
        low, high = axis.get_view_interval()
        if high - low > 5000:
            axis.set_major_formatter(EngFormatter(sep=""))


def error_plots(scores: dict[str, Any]) -> dict[str, str]:
    """Draw the errors in `scores`, from `evaluate`. Each picture's key describes it."""
    sample = scores["sample"]
    label, low, high, truth = (np.array(sample[key]) for key in ("label", "low", "high", "truth"))
    is_held, both = (low <= truth) & (truth <= high), _limits(label, truth)
    agreement = _axes("true", "predicted")
    agreement.plot(both, both, ":", color=SOURCE_COLOUR)
    agreement.set(xlim=both, ylim=both)
    _scatter(agreement, truth, label, is_held)

    residuals, order = _axes("predicted", "true less predicted"), np.argsort(label)
    below, above = low - label, high - label
    residuals.fill_between(label[order], below[order], above[order], color="#e9ecef")
    residuals.axhline(0, color=SOURCE_COLOUR, linestyle=":")
    residuals.set(xlim=_limits(label), ylim=_limits(truth - label, below, above))
    _scatter(residuals, label, truth - label, is_held)

    coverage, bands = _axes("predicted, lowest fifth to highest", "coverage"), scores["bands"]
    coverage.bar(range(len(bands)), [band["coverage"] for band in bands], color=LINE_COLOUR)
    coverage.axhline(scores["level"], color=TARGET_COLOUR, linestyle="--")
    coverage.set(ylim=(0, 1.02), xticks=[])
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    drawn = {"Predicted against true": agreement, "Residuals": residuals, "Coverage": coverage}
    return {name: _embedded(axes.figure) for name, axes in drawn.items()}
