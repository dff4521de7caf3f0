"""Draw a study's panels. No pyplot, so it needs no display and changes no global state."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from acclimate.errors import AcclimateError
from acclimate.files import atomic_path
from acclimate.research.theory.numerics import Array
from acclimate.research.theory.study import Bars, Cell, Lines, Spread, Study
from acclimate.store.outputs import refuse_other_file

PANELS_PER_ROW = 3
# Safe for colour-blind readers. Dashes and markers also differ, since curves often coincide.
LINE_STYLES = (
    ("#555555", ":", "s"),
    ("#E69F00", "--", "^"),
    ("#009E73", "-.", "D"),
    ("#0072B2", "-", "o"),
)
CREATOR = "acclimate theory"
MOST_MARKED_POINTS = 30
MOST_FINELY_TICKED_RANGE = 1_000


def check_figure_path(path: Path) -> None:
    """Refuse an unknown format, or a file that the lab did not make."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise AcclimateError(f"--out must end in .png, .pdf or .svg, and {path} does not.")
    refuse_other_file(path, "a figure", lambda old: CREATOR.encode() in old.read_bytes())


def save_figure(study: Study, path: Path) -> None:
    count = len(study.panels)
    columns = min(count, PANELS_PER_ROW)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(6.4, 4.2 * columns), 0.4 + 3.2 * rows), layout="constrained")
    figure.suptitle(study.title, fontsize=11)
    for position, panel in enumerate(study.panels, start=1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(panel.title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if isinstance(panel, Lines):
            _draw_lines(axes, panel)
        else:
            _draw_bars(axes, panel)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=90, metadata={"Creator": CREATOR})


def _draw_lines(axes: Axes, panel: Lines) -> None:
    x, _ = _means_and_sds(row[panel.x] for row in panel.rows)
    styles = LINE_STYLES[-len(panel.columns) :]
    for column, (colour, dashes, marker) in zip(panel.columns, styles, strict=True):
        y, sd = _means_and_sds(row[column] for row in panel.rows)
        shown = marker if len(x) <= MOST_MARKED_POINTS else ""
        axes.plot(x, y, color=colour, linestyle=dashes, marker=shown, markersize=3.5, label=column)
        if sd.any():
            axes.fill_between(x, y - sd, y + sd, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=panel.x, ylabel=panel.y_label)
    if panel.log_x and x.min() == 0:
        linear_below = 10 ** np.floor(np.log10(x[x > 0].min(initial=max(x.max(), 1))))
        axes.set_xscale("symlog", linthresh=linear_below, linscale=0.4)
        axes.set_xlim(left=0)
    elif panel.log_x:
        axes.set_xscale("log")
        if x.max() / x.min() <= MOST_FINELY_TICKED_RANGE:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif all(isinstance(row[panel.x], int) for row in panel.rows):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if panel.log_y:
        axes.set_yscale("log")
    axes.grid(alpha=0.25)
    if len(panel.columns) > 1:
        axes.legend(fontsize=8)


def _draw_bars(axes: Axes, panel: Bars) -> None:
    means, sds = _means_and_sds(panel.values.values())
    axes.barh(list(panel.values), means, xerr=sds, color=LINE_STYLES[-1][0], height=0.6)
    axes.invert_yaxis()
    axes.set_xlabel(panel.value_label)
    axes.tick_params(axis="y", labelsize=9)
    axes.grid(axis="x", alpha=0.25)


def _means_and_sds(cells: Iterable[Cell]) -> tuple[Array, Array]:
    pairs = [(cell.mean, cell.sd) if isinstance(cell, Spread) else (cell, 0.0) for cell in cells]
    means, sds = np.array(pairs, dtype=float).T
    return means, sds
