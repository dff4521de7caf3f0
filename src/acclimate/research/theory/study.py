"""What a study returns: rows for a table and panels for a figure, with no drawing code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import TypeAlias

from acclimate.research.theory.numerics import check_count


@dataclass(frozen=True)
class Spread:
    """Mean and standard deviation over seeds."""

    mean: float
    sd: float


Cell: TypeAlias = str | int | float | Spread | None
Row: TypeAlias = Mapping[str, Cell]


@dataclass(frozen=True)
class Lines:
    """A panel that plots some columns of `rows` against another. None leaves a gap."""

    title: str
    rows: Sequence[Row]
    x: str
    columns: Sequence[str]
    y_label: str
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Bars:
    """A panel with one horizontal bar per entry."""

    title: str
    values: Mapping[str, Cell]
    value_label: str


@dataclass(frozen=True)
class Study:
    title: str
    rows: Sequence[Row]
    panels: Sequence[Lines | Bars]
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, object]:
        rows = [
            {name: asdict(cell) if isinstance(cell, Spread) else cell for name, cell in row.items()}
            for row in self.rows
        ]
        return {"title": self.title, "rows": rows, "notes": list(self.notes)}

    def text_rows(self) -> list[list[str]]:
        return [[_text(cell) for cell in row.values()] for row in self.rows]


def seed_range(seeds: int) -> range:
    check_count("seeds", seeds)
    return range(seeds)


def spreads(runs: Sequence[Mapping[str, float]]) -> dict[str, Spread]:
    """Summarise each key over runs that share their keys."""
    columns = {name: [float(run[name]) for run in runs] for name in runs[0]}
    return {name: Spread(fmean(x), stdev(x) if len(x) > 1 else 0.0) for name, x in columns.items()}


def _text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return f"{cell.mean:.4f} ± {cell.sd:.4f}"
    if isinstance(cell, float):
        return f"{cell:z.4f}"
    return "-" if cell is None else str(cell)


def over_seeds(measure: Callable[[int], Mapping[str, float]], seeds: int) -> dict[str, Spread]:
    """Summarise what `measure` gives for each seed."""
    return spreads([measure(seed) for seed in seed_range(seeds)])
