"""What `columns.encode` does, as ONNX operators with one input for each column."""

import warnings

import numpy as np
import pandas as pd

from acclimate.modalities.tables.columns import encode
from acclimate.modalities.tables.dates import CYCLE_DAYS, WAVE_STEPS
from acclimate.modalities.tables.layout import Column, TableFormat
from acclimate.modalities.tables.patterns import any_of, spellings
from acclimate.models.operators import FLOAT, Fed, Front, Op, Term, as_column, op

SECONDS_A_DAY = 86_400.0
MOST_ALTERNATIVES = 50
"""RE2 refuses an expression with several hundred long phrases."""


def _one_hot(cells: Fed, categories: tuple[str, ...], loosely: bool) -> list[Op]:
    """Expressions find each bit of the category's number, which takes far fewer than one each."""
    patterns, numbers = spellings(categories, loosely), np.arange(1, len(categories) + 1)
    bits, powers = [], []
    for power in 2 ** np.arange(len(categories).bit_length()):
        own = [patterns[number - 1] for number in numbers if number & power]
        for start in range(0, len(own), MOST_ALTERNATIVES):
            pattern = any_of(own[start : start + MOST_ALTERNATIVES])
            bits.append(as_column(op("RegexFullMatch", cells, pattern=pattern)))
            powers.append([power])
    number = op("MatMul", op("Concat", *bits, axis=1), np.array(powers, np.float32))
    return [op("Cast", op("Equal", number, numbers.astype(np.float32)), to=FLOAT)]


def _filled(values: Term, is_missing: Op, column: Column, kind: type[np.floating]) -> list[Op]:
    value = as_column(op("Where", is_missing, kind(column.median), values))
    return [value, as_column(is_missing)] if column.flags_missing else [value]


def _dated(seconds: Fed, column: Column) -> list[Op]:
    """In float64, since float32 holds a date only to about three minutes."""
    assert column.dates
    is_missing, days = (
        op("IsNaN", seconds),
        op("Div", op("Floor", seconds), np.float64(SECONDS_A_DAY)),
    )
    held = op("Min", op("Max", days, np.float64(column.dates.first)), np.float64(column.dates.last))
    features = _filled(held, is_missing, column, np.float64)
    steps = np.float64(WAVE_STEPS)
    for cycle in column.dates.cycles:
        turns = op("Div", days, np.float64(CYCLE_DAYS[cycle]))
        angle = op("Mul", op("Sub", turns, op("Floor", turns)), np.float64(2 * np.pi))
        for phase in (0, np.pi / 2):  # Not every onnxruntime has a float64 cosine.
            wave = op("Sin", op("Add", angle, np.float64(phase)))
            wave = op("Div", op("Round", op("Mul", wave, steps)), steps)
            features.append(as_column(op("Where", is_missing, np.float64(0), wave)))
    return features


def _features(cells: Fed, column: Column, loosely: bool) -> list[Op]:
    if column.categories is not None:
        return _one_hot(cells, column.categories, loosely)
    if column.dates:
        return _dated(cells, column)
    return _filled(cells, op("IsNaN", cells), column, np.float32)


def _cells(block: np.ndarray, column: Column) -> np.ndarray:
    """The cells, as the file takes them, that gave these features."""
    if column.categories is not None:
        return np.where(block.any(1), np.array(column.categories, object)[block.argmax(1)], "")
    values = np.where(block[:, 1] > 0, np.nan, block[:, 0]) if column.flags_missing else block[:, 0]
    return (SECONDS_A_DAY * values.astype(np.float64)).round() if column.dates else values


def raw_columns(argument: str, layout: TableFormat, rows: np.ndarray) -> tuple[Front, np.ndarray]:
    """Returns too how Python encodes the examples, which are decoded from `rows`."""
    inputs, features, frame = [], [], {}
    for column, span in layout.spans():
        inputs.append(cells := Fed(column.name, _cells(rows[:, span], column)))
        features += _features(cells, column, layout.matches_spellings)
        frame[column.name] = (
            pd.to_datetime(cells.example, unit="s") if column.dates else cells.example
        )
    with warnings.catch_warnings(action="ignore"):  # The run has given them already.
        rows = encode(
            pd.DataFrame(frame), layout.model_copy(update={"ignored": ()}), "the examples"
        )
    return Front(argument, tuple(inputs), op("Concat", *features, axis=1)), rows
