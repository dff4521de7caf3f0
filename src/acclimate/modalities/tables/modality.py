"""Tables: columns of numbers and categories, or an (N, D) array."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from acclimate.compute import Budget, ItemCost, numpy_generator
from acclimate.console import warn
from acclimate.data import tables
from acclimate.data.changes import spelling_key
from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import LEFT_OUT, Failures, Items, Pool, blocks, row_keys, set_aside
from acclimate.data.numbers import decimal_mark_of, read_numbers
from acclimate.data.options import Reading
from acclimate.data.table_files import check_width
from acclimate.data.tables import is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import STREAM_BLOCK, C, Choices, Export, Modality, Reader, Shown
from acclimate.modalities.tables import cells as categories
from acclimate.modalities.tables import cells as dates
from acclimate.modalities.tables.cells import Column, Dates, TableFormat, flatten
from acclimate.modalities.tables.encoding import learn_format, match_columns, read_cells
from acclimate.models.formats import VECTOR_ENCODERS, Architecture, vector_flops
from acclimate.settings import filled

if TYPE_CHECKING:
    from torch import nn

    from acclimate.models.networks.network import Network


# Leaving out what a column of dates cannot tell about the target.
#
# Later data has later dates. Whatever weight a model gives them by chance then pushes every target
# row the same way, which no other idle column does.

SAMPLE = 20_000
BINS = {"year": 12, "week": 7, "day": 12}
TREND_BINS = 5
PERMUTATIONS, DEVIATIONS = 100, 4


def _quantiles(values: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(pd.Series(values).rank(pct=True).mul(count).fillna(-1).to_numpy(), float)


def _tells(places: np.ndarray, classes: np.ndarray) -> bool:
    """Whether chi-squared, with `places` rounded up to bins, is beyond that of shuffled labels."""
    bins = pd.factorize(np.ceil(places), use_na_sentinel=False)[0]
    expected = np.outer(np.bincount(bins), np.bincount(classes)).ravel()

    def dependence(numbers: np.ndarray) -> float:
        counts = np.bincount(bins * (classes.max() + 1) + numbers, minlength=len(expected))
        return float((counts**2 / expected).sum())

    generator = numpy_generator("idle dates", "chance")
    chance = [dependence(generator.permutation(classes)) for _ in range(PERMUTATIONS)]
    return bool(dependence(classes) > np.mean(chance) + DEVIATIONS * np.std(chance) + 1e-9)


def _lies_beyond(target: Items | None, name: str, source: Dates) -> bool:
    """Whether nearly all the target is later, or earlier, than the source."""
    if target is None or not isinstance(frame := target.content, pd.DataFrame):
        return False
    if not (found := [column for column in frame.columns if is_among(column, [name])]):
        return False
    cells = frame[name if name in found else found[0]]
    days = dates.read_days(cells.iloc[:: 1 + len(cells) // SAMPLE], source.day_first).values
    is_within = (days >= source.first) & (days <= source.last)
    return bool(is_within.sum() < 0.1 * np.isfinite(days).sum())


def _useful_part(
    column: Column, cells: pd.Series, classes: np.ndarray, target: Items | None
) -> Column:
    assert column.dates
    days = dates.read_days(cells, column.dates.day_first).values
    cycles = tuple(
        cycle
        for cycle in column.dates.cycles
        if _tells((days / dates.CYCLE_DAYS[cycle] % 1 * BINS[cycle] + 1e-6) // 1, classes)
    )
    # Beyond the source's range all dates count as its end, so the trend tells no rows apart.
    is_beyond = _lies_beyond(target, column.name, column.dates)
    has_trend = not is_beyond and _tells(_quantiles(days, TREND_BINS), classes)
    flat = {} if has_trend else {"first": column.median, "last": column.median}
    kept = column.dates.model_copy(update={"cycles": cycles, **flat})
    return column.model_copy(update={"dates": kept})


def without_idle_dates(
    layout: TableFormat, frame: pd.DataFrame, sources: Sequence[Items], dataset: Dataset
) -> TableFormat:
    """`frame` holds the rows of `sources` in turn. An idle date stays, as a constant."""
    if not any(column.dates for column in layout.columns):
        return layout
    rows = numpy_generator("idle dates").permutation(len(frame))[:SAMPLE]
    labels = np.concatenate([dataset.task.encode(source) for source in sources])
    classes = pd.factorize(dataset.task.strata(labels)[rows])[0]
    columns = tuple(
        _useful_part(column, frame[column.name].iloc[rows], classes, dataset.target)
        if column.dates
        else column
        for column in layout.columns
    )
    idle = [
        column.name
        for column in columns
        if column.dates and column.dates.first == column.dates.last and not column.dates.cycles
    ]
    if idle:
        warn(
            f"Not learning from dates in {sources[0].name} that say nothing about the target's "
            f"labels: {listing(idle)}."
        )
    return layout.model_copy(update={"columns": columns})


# The recipe, encoder and column format for a table, where the user leaves them open.


def source_format(dataset: Dataset) -> TableFormat:
    first = dataset.sources[0]
    assert isinstance(first.content, pd.DataFrame)
    frames, wanted = [first.content], list(first.content.columns)
    for other in dataset.sources[1:]:
        assert isinstance(other.content, pd.DataFrame)
        names = match_columns(other.content, wanted, other.name)
        frames.append(other.content[list(names.values())].set_axis(wanted, axis=1))
    categorical = [name for name in wanted if is_among(name, dataset.reading.categorical)]
    frame = pd.concat(frames) if len(frames) > 1 else frames[0]
    layout = learn_format(frame, first.name, categorical)
    return without_idle_dates(layout, frame, dataset.sources, dataset)


def choose_recipe(wishes: Choices, dataset: Dataset) -> tuple[str, str]:
    if wishes.backbone == "mlp":
        return "balanced-stoc", "mlp has no pretrained weights"
    return "frozen", "the columns can serve as features just as they are"


def choose_model(choices: C, trains: bool) -> C:
    if choices.backbone not in (None, *VECTOR_ENCODERS):
        raise AcclimateError(
            f"The backbone {choices.backbone!r} takes images. Tables use 'mlp' or 'none'."
        )
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to tables.")
    choices = filled(choices, backbone="mlp" if trains else "none").model_copy(
        update={"pretrained": False}
    )
    return filled(choices, width=128, depth=2) if choices.backbone == "mlp" else choices


# A table's columns as they came, before gaps are filled or categories encoded.

MOST_NAMES = 10_000
"""A column with more values than this is nearly an id, and only those sampled are listed."""


def row_cells(frame: pd.DataFrame, position: int) -> list[tuple[str, str]]:
    if frame.dtypes.nunique() == 1:
        cells = list(frame.iloc[position].to_numpy())
    else:  # Taken as one row, whole numbers beside fractions would gain a ".0".
        cells = [column.iloc[0] for _, column in frame.iloc[[position]].items()]
    shown = ["" if pd.isna(cell) is True else str(cell) for cell in cells]
    return [(str(name), text or "(empty)") for name, text in zip(frame, shown, strict=True)]


def _as_text(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(cells) and (cells.dropna() % 1 == 0).all():
        cells = cells.astype("Int64")
    return cells.astype("string").fillna("")


def _categories(
    cells: pd.Series, positions: np.ndarray, column: Column, loosely: bool
) -> pd.Series:
    """Spellings that the model takes for one category get one name."""
    assert column.categories is not None
    text = _as_text(cells)
    sampled = text.iloc[positions]
    typed = text.value_counts().index
    if len(typed) > MOST_NAMES:
        typed = sampled.value_counts().index
    keys = np.array([spelling_key(value) for value in typed], object)
    known = categories.positions_among(column.categories, keys, loosely)
    commonest: dict[str, str] = {}
    names = {}
    for value, key, place in zip(typed, keys, known, strict=True):
        own = column.categories[place] if place >= 0 else key
        names[value] = commonest.setdefault(own, value.strip() if own == key else own)
    listed = [name for name in commonest.values() if name]
    values = pd.Index(listed, dtype=object).get_indexer(sampled.map(names).astype(object))
    return pd.Series(pd.Categorical.from_codes(values, listed))


def _numbers(cells: pd.Series, mark: str) -> pd.Series:
    numbers = read_numbers(cells, mark)
    values = numbers.values
    if numbers.is_word.any():
        rows, words = categories.distinct_text(cells)
        if set(words) - {""} <= set(categories.YES_AND_NO):
            values = np.array([categories.YES_AND_NO.get(word, np.nan) for word in words])[rows]
    # As the model has them: 0.1 from a CSV file and from a float32 array are then one value.
    with np.errstate(over="ignore"):
        return pd.Series(values.astype(np.float32))


def _dates(cells: pd.Series, day_first: bool | None) -> pd.Series:
    """Later data has later dates, which is no news. Only their absence is."""
    is_empty = np.isnan(dates.read_days(cells, day_first).values)
    return pd.Series(pd.Categorical.from_codes(np.where(is_empty, -1, 0), ["dated"]))


def raw_columns(
    frame: pd.DataFrame, layout: TableFormat, positions: np.ndarray, table: str
) -> dict[str, pd.Series]:
    some, _ = flatten(frame.iloc[positions], table)
    names = match_columns(some, [column.name for column in layout.columns], table)
    mark, found = decimal_mark_of(some), {}
    for column in layout.columns:
        name = names[column.name]
        if column.categories is not None:
            loosely = layout.matches_spellings
            found[column.name] = _categories(frame[name], positions, column, loosely)
        elif column.dates:
            found[column.name] = _dates(some[name], column.dates.day_first)
        else:
            found[column.name] = _numbers(some[name], mark or column.decimal_mark)
    return found


# Any table, or an (N, D) array, that no other kind claims.

PLAIN_CLAIM = 0.5
"""Any table will do, so a kind that recognises its own columns claims more."""


def _frame(array: Array) -> pd.DataFrame:
    if len(array.shape) != 2:
        raise AcclimateError(
            f"'features' in {array.name} has shape {array.shape}. Features are (N, D); images are "
            "(N, H, W) or (N, H, W, C)."
        )
    check_width(array.shape[1], array.name)
    return tables.tidy(pd.DataFrame(array.load(), copy=False), array.name)


class TableReader(Reader):
    kind, called, noun, array_key = "table", "a table", "rows", "features"
    item_in_each_row = True

    def _may_hold(self, container: Container) -> bool:
        if isinstance(container, Array):
            return container.key == self.array_key if container.key else len(container.shape) == 2
        return isinstance(container, Table)

    def claim(self, container: Container, reading: Reading) -> float:
        return PLAIN_CLAIM if self._may_hold(container) else 0

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Table):
            return container.items(self.kind, container.frame)
        if isinstance(container, Array) and self._may_hold(container):
            frame, margins = set_aside(_frame(container), reading)
            given = container.margins  # An .npz file's groups, and a Series' index.
            groups = given.groups if margins.groups is None else margins.groups
            roles = {**margins.roles, **given.roles}
            margins = replace(margins, roles=roles, index=given.index, groups=groups)
            return replace(container, margins=margins).items(self.kind, frame)
        return None

    def modality(self) -> Modality[Any]:

        return Tables()


# What a model makes of each column, in the words that `check` prints.

_FIRST_OF_LIST = re.compile(r"(.*)\[0\]")


def column_roles(layout: TableFormat) -> dict[str, str]:
    roles = dict.fromkeys(layout.ignored, LEFT_OUT)
    for column in layout.columns:
        is_category = column.categories is not None
        roles[column.name] = "category" if is_category else "date" if column.dates else "number"
        if listed := _FIRST_OF_LIST.fullmatch(column.name):
            roles.setdefault(listed[1], "list of numbers")
    return roles


# Tables: columns of numbers and categories, or an (N, D) array.

FLOPS_PER_16_FEATURES = 3000
CELLS_AT_ONCE = 10_000_000
"""A larger table is laid out a batch at a time, which is slower but takes no more memory."""


class Tables(Modality[TableFormat]):
    reader = TableReader()
    Format = TableFormat
    default_seconds = 60

    def load(self, items: Items, layout: TableFormat) -> tuple[Pool, Failures]:
        rows, (width,) = read_cells(items.content, layout, items.name), layout.shape
        parts = (rows.by_feature(part) for part in blocks(len(rows), CELLS_AT_ONCE // width + 1))
        keys = np.concatenate([row_keys(pd.DataFrame(part, copy=False)) for part in parts])
        is_small = len(rows) * width <= CELLS_AT_ONCE
        return Pool.of(rows[np.arange(len(rows))] if is_small else rows, keys), {}

    def stream(
        self, items: Items, layout: TableFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        rows = read_cells(items.content, layout, items.name)
        for index in blocks(len(rows), STREAM_BLOCK):
            yield index, rows[index], {}

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        return self.load(items, dataset.once(source_format))

    def show(self, items: Items, position: int) -> Shown:
        assert isinstance(items.content, pd.DataFrame)
        return Shown(cells=row_cells(items.content, position))

    def column_layout(self, dataset: Dataset) -> TableFormat:
        return dataset.once(source_format)

    def raw_columns(
        self, items: Items, layout: TableFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        return raw_columns(items.content, layout, positions, items.name)

    def columns(self, rows: np.ndarray, layout: TableFormat) -> dict[str, pd.Series]:
        found = {}
        for column, span in layout.spans():
            if column.dates:
                continue  # Later data has later dates, which is no news.
            block = rows[:, span]
            if column.categories is not None:
                names = np.array([name or "(empty)" for name in column.categories], object)
                values = np.where(block.any(1), names[block.argmax(1)], "(empty or new)")
            else:
                values = np.where(column.flags_missing and block[:, 1] > 0, np.nan, block[:, 0])
            found[column.name] = pd.Series(values)
        return found

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return column_roles(dataset.once(source_format))

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        return choose_recipe(wishes, dataset)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        return choices if has_model else choose_model(choices, trains), []

    def layout(self, choices: Choices, dataset: Dataset) -> TableFormat:
        return dataset.once(source_format)

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        keys = {"width", "depth"} if choices.backbone == "mlp" else set()
        options = choices.model_dump(include=keys, exclude_none=True)
        return Architecture(library="acclimate", name=choices.backbone, options=options)

    def cost(self, architecture: Architecture, layout: TableFormat) -> ItemCost:
        (features,) = layout.shape
        traffic = FLOPS_PER_16_FEATURES * (features // 16)
        return ItemCost(vector_flops(architecture, features), traffic)

    def describe(self, choices: Choices) -> str:
        return "an MLP" if choices.backbone == "mlp" else "the table's own columns"

    def build_encoder(self, architecture: Architecture, layout: TableFormat) -> nn.Module:
        from acclimate.models.networks.backbones import vector_encoder

        return vector_encoder(architecture, layout.shape[0])

    def example(self, layout: TableFormat, reading: Reading) -> pd.DataFrame:
        return pd.DataFrame([layout.usual_row()])

    def export(self, model: Network, layout: TableFormat, rows: np.ndarray) -> Export:
        from acclimate.modalities.tables.export import from_columns

        return from_columns(model, layout, rows)
