"""What `columns.encode` does, as ONNX operators with one input for each column."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pandas as pd

from acclimate.data.numbers import MISSING
from acclimate.modalities.tables.cells import (
    CYCLE_DAYS,
    WAVE_STEPS,
    YES_AND_NO,
    Column,
    TableFormat,
    loose_key,
)
from acclimate.modalities.tables.encoding import encode
from acclimate.models.formats import FLOAT, Fed, Front, Op, Term, as_column, op

# The spellings that count as each category, as regular expressions in RE2's syntax.

_SPACE = r"[\s\pZ]"


def any_of(patterns: Iterable[str]) -> str:
    return rf"(?i){_SPACE}*(?:{'|'.join(patterns)}){_SPACE}*"


def _literal(text: str) -> str:
    escaped = "".join(
        c if c.isalnum() else _SPACE if c == " " else rf"\x{{{ord(c):x}}}" for c in text
    )
    return escaped.replace("ss", "(?:ss|ß)")  # Python folds it to two letters, and RE2 does not.


def _with_any_separators(key: str) -> str:
    """Between two letters, or a letter and a digit."""
    pattern = ""
    for character, following in pairwise(f"{key} "):
        pair = character + following
        pattern += _literal(character) + r"[\s_-]*" * (pair.isalnum() and not pair.isdigit())
    return pattern + r"\.?"


def _loose_spellings(key: str, answers: bool) -> list[str]:
    if not key:
        return list(map(_literal, MISSING))
    if re.fullmatch("[0-9]+", key):
        words = [word for word, value in YES_AND_NO.items() if answers and str(value) == key]
        return [rf"0*{key}(?:\.0*)?", *words]
    return [_with_any_separators(key)] if loose_key(key, answers) == key else []


def spellings(categories: tuple[str, ...], loosely: bool) -> list[str]:
    """As `positions_among` matches, so no cell fits two. Accents may be left off, but not added."""
    answers = {loose_key(category, True) for category in categories} <= {"", "0", "1"}
    keys = [loose_key(category, answers) for category in categories]
    counts, patterns = Counter(keys), []
    for category, key in zip(categories, keys, strict=True):
        forms = dict.fromkeys(unicodedata.normalize(form, category) for form in ("NFC", "NFD"))
        loose = _loose_spellings(key, answers) if loosely and counts[key] == 1 else []
        patterns.append("|".join([*map(_literal, forms), *loose]))
    return patterns


# What `columns.encode` does, as ONNX operators with one input for each column.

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
