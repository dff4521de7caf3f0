"""Tables as a kind of data: columns of numbers, dates and categories, or an (N, D) array."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from acclimate.data.changes import spelling_key
from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Array, Table
from acclimate.data.items import LEFT_OUT, Failures, Items, Pool, blocks, row_keys, set_aside
from acclimate.data.numbers import decimal_mark_of
from acclimate.data.options import Reading
from acclimate.data.table_files import check_width
from acclimate.data.tables import tidy
from acclimate.errors import AcclimateError
from acclimate.modalities import base
from acclimate.modalities.tables import cells as read
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import decode, match_columns, numbers_of, read_cells
from acclimate.modalities.tables.learning import sources_format
from acclimate.models.formats import VECTOR_ENCODERS, Architecture, vector_flops
from acclimate.models.networks.hardware import Budget, ItemCost
from acclimate.settings import filled

if TYPE_CHECKING:
    from torch import nn

CELLS_AT_ONCE = 10_000_000
"""A larger table is laid out a batch at a time, which is slower but takes no more memory."""
MOST_NAMES = 10_000
"""A column with more values than this is nearly an id, so only the sampled values are listed."""


def source_format(dataset: Dataset) -> TableFormat:
    """Learn the format of all the source's columns."""
    frame: pd.DataFrame = dataset.first.content
    if not (layout := sources_format(dataset, list(frame.columns))).columns:
        raise AcclimateError(f"There are no columns to learn from in {dataset.first.name}.")
    return layout


class TableReader(base.Reader):
    kind, called, noun, array_key = "table", "a table", "rows", "features"
    item_in_each_row = True

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        if isinstance(container, Table):
            return container.items(self.kind, container.frame)
        name, shape = container.name, container.shape
        if container.key == self.array_key and len(shape) != 2:
            raise AcclimateError(
                f"'features' in {name} has shape {shape}. Features are (N, D); images are "
                "(N, H, W) or (N, H, W, C)."
            )
        if container.key not in (None, self.array_key) or len(shape) != 2:
            return None
        check_width(shape[1], name)
        frame, metadata = set_aside(tidy(pd.DataFrame(container.load(), copy=False), name), reading)
        given = container.metadata  # An .npz file's groups, and a Series' index.
        groups = given.groups if metadata.groups is None else metadata.groups
        roles = {**metadata.roles, **given.roles}
        metadata = replace(metadata, roles=roles, index=given.index, groups=groups)
        return replace(container, metadata=metadata).items(self.kind, frame)

    def show(self, items: Items, position: int) -> base.Shown:
        return base.Shown(cells=row_cells(items.content, position))

    def modality(self) -> base.Modality[Any]:
        return Tables()


class TablePlanner(base.Planner[TableFormat]):
    called, fixed_backbone, trained_backbone = "tables", "none", "mlp"
    why_frozen = "the columns can serve as features just as they are"
    default_seconds = 60

    def choose_model(
        self, choices: base.C, dataset: Dataset, budget: Budget, trains: bool
    ) -> tuple[base.C, list[str]]:
        choices = self.with_backbone(choices, trains)
        if choices.backbone not in VECTOR_ENCODERS:
            raise AcclimateError(
                f"The backbone {choices.backbone!r} takes images. For a table, use 'mlp' or 'none'."
            )
        return filled(choices, width=128, depth=2) if choices.backbone == "mlp" else choices, []

    def layout(self, choices: base.Choices, dataset: Dataset) -> TableFormat:
        return dataset.once(source_format)

    def traits(self, choices: base.Choices) -> base.Traits:
        return base.Traits("an MLP" if choices.backbone == "mlp" else "the table's own columns")


class TableEncoders(base.Encoders[TableFormat]):
    def build(self, architecture: Architecture, layout: TableFormat) -> nn.Module:
        from acclimate.models.networks.network import vector_encoder

        return vector_encoder(architecture, layout.shape[0])

    def cost(self, architecture: Architecture, layout: TableFormat) -> ItemCost:
        (features,) = layout.shape
        traffic = base.FLOPS_PER_VALUE * (features // 16)  # 16 features cost as much as one pixel.
        return ItemCost(vector_flops(architecture, features), traffic)


def column_roles(layout: TableFormat) -> dict[str, str]:
    """Return what the model makes of each column, in the words that `check` prints."""
    roles = dict.fromkeys(layout.ignored, LEFT_OUT)
    for column in layout.columns:
        is_category = column.categories is not None
        roles[column.name] = "category" if is_category else "date" if column.dates else "number"
        if column.name.endswith("[0]"):
            roles.setdefault(column.name.removesuffix("[0]"), "list of numbers")
    return roles


def _named_categories(
    cells: pd.Series, positions: np.ndarray, categories: tuple[str, ...], loosely: bool
) -> pd.Categorical:
    """Return the cells at `positions`, with one name for all spellings of a category."""
    text = read.as_text(cells)
    sampled = text.iloc[positions]
    if len(typed := text.value_counts().index) > MOST_NAMES:
        typed = sampled.value_counts().index
    keys = np.array([spelling_key(value) for value in typed], object)
    places = read.positions_among(categories, keys, loosely)
    commonest: dict[str, str] = {}
    names = {}
    for value, key, place in zip(typed, keys, places, strict=True):
        category = categories[place] if place >= 0 else key
        shown = value.strip() if category == key else category
        names[value] = commonest.setdefault(category, shown)
    listed = [name for name in commonest.values() if name]
    codes = pd.Index(listed, dtype=object).get_indexer(sampled.map(names).astype(object))
    return pd.Categorical.from_codes(codes, listed)


class TableColumns(base.NamedColumns[TableFormat]):
    def layout(self, dataset: Dataset) -> TableFormat:
        return dataset.once(source_format)

    def roles(self, dataset: Dataset) -> dict[str, str]:
        return column_roles(self.layout(dataset))

    def values(
        self, items: Items, layout: TableFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        frame: pd.DataFrame = items.content
        some, _ = read.flatten(frame.iloc[positions], items.name)
        names = match_columns(some, list(layout.groups), items.name)
        mark, loosely, found = decimal_mark_of(some), layout.matches_spellings, {}
        for column, name in zip(layout.columns, names.values(), strict=True):
            if column.categories is not None:
                values = _named_categories(frame[name], positions, column.categories, loosely)
            elif column.dates:  # Later dates are expected in later data, so compare only the gaps.
                is_empty = np.isnan(read.read_days(some[name], column.dates.day_first).values)
                values = pd.Categorical.from_codes(np.where(is_empty, -1, 0), ["dated"])
            else:  # In float32, 0.1 from a CSV file and from an array are one value.
                numbers = numbers_of(some[name], mark or column.decimal_mark)
                with np.errstate(over="ignore"):
                    values = numbers.values.astype(np.float32)
            found[column.name] = pd.Series(values)
        return found

    def from_rows(self, rows: np.ndarray, layout: TableFormat) -> dict[str, pd.Series]:
        cells = decode(rows, layout).select_dtypes(exclude="datetime")
        words = cells.select_dtypes(exclude="number").fillna("(empty or new)")
        return dict(cells.items()) | dict(words.replace("", "(empty)").items())


def row_cells(frame: pd.DataFrame, position: int) -> list[tuple[str, str]]:
    """Return the names and the texts of one row's cells, for a person to read."""
    if frame.dtypes.nunique() == 1:
        cells = list(frame.iloc[position].to_numpy())
    else:  # Taken as one row, whole numbers beside fractions would gain a ".0".
        cells = [column.iloc[0] for _, column in frame.iloc[[position]].items()]
    shown = ["" if pd.isna(cell) is True else str(cell) for cell in cells]
    return [(str(name), text or "(empty)") for name, text in zip(frame, shown, strict=True)]


class Tables(base.Modality[TableFormat]):
    reader, Format = TableReader(), TableFormat
    planner, encoders, named_columns = TablePlanner(), TableEncoders(), TableColumns()

    def load(self, items: Items, layout: TableFormat) -> tuple[Pool, Failures]:
        rows, (width,) = read_cells(items.content, layout, items.name), layout.shape
        parts = (rows.by_feature(part) for part in blocks(len(rows), CELLS_AT_ONCE // width + 1))
        keys = np.concatenate([row_keys(pd.DataFrame(part, copy=False)) for part in parts])
        is_small = len(rows) * width <= CELLS_AT_ONCE
        return Pool.of(rows[np.arange(len(rows))] if is_small else rows, keys), {}

    def stream(self, items: Items, layout: TableFormat) -> base.Stream:
        rows = read_cells(items.content, layout, items.name)
        for index in blocks(len(rows), base.STREAM_BLOCK):
            yield index, rows[index], {}

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        return self.load(items, dataset.once(source_format))

    def example(self, layout: TableFormat, reading: Reading) -> pd.DataFrame:
        return pd.DataFrame([layout.usual_row()])
