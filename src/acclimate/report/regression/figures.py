"""The pictures of a model's errors. They are separate, so that a narrow screen can stack them."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from acclimate.report import figures
from acclimate.report.figures import SOURCE_COLOUR, TARGET_COLOUR

HELD_COLOUR = "#364fc7"
TAIL = 0.005
"""So many values at each end may lie beyond an axis, or one wild label would flatten the rest."""


def _axes(across: str, up: str) -> Any:
    margins = {"left": 0.22, "right": 0.96, "top": 0.93, "bottom": 0.16}
    axes = Figure((3.2, 3.0)).subplots(gridspec_kw=margins)
    axes.set(xlabel=across, ylabel=up)
    return axes


def _limits(*values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(np.concatenate(values), [TAIL, 1 - TAIL], method="nearest")
    margin = 0.06 * (high - low) or 1
    return low - margin, high + margin


def _scatter(axes: Any, across: np.ndarray, up: np.ndarray, is_held: np.ndarray) -> None:
    """A point beyond the limits is drawn on the edge."""
    across, up = across.clip(*axes.get_xlim()), up.clip(*axes.get_ylim())
    for own, colour, marker in ((is_held, HELD_COLOUR, "o"), (~is_held, TARGET_COLOUR, "^")):
        style = {"marker": marker, "alpha": 0.55, "linewidths": 0, "clip_on": False}
        axes.scatter(across[own], up[own], 14, colour, **style)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4))
        low, high = axis.get_view_interval()
        if high - low > 5000:
            axis.set_major_formatter(EngFormatter(sep=""))


def error_plots(scores: dict[str, Any]) -> dict[str, str]:
    """By their description. `scores` are as `evaluate` gives them."""
    label, low, high, truth = (
        np.array(scores["sample"][key]) for key in ("label", "low", "high", "truth")
    )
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
    coverage.bar(range(len(bands)), [band["coverage"] for band in bands], color=HELD_COLOUR)
    coverage.axhline(scores["level"], color=TARGET_COLOUR, linestyle="--")
    coverage.set(ylim=(0, 1.02), xticks=[])
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    drawn = {"Predicted against true": agreement, "Residuals": residuals, "Coverage": coverage}
    return {name: figures._embedded(axes.figure) for name, axes in drawn.items()}
