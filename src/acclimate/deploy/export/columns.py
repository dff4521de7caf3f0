"""A table's encoding inside an ONNX file: the file's inputs, and the graph that encodes them.

Numbers and dates go through `Column.features`, as in Python. Categories are found by regular
expressions, since ONNX cannot fold the spelling of a string.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from spox.opset.ai.onnx.v20 import regex_full_match

from acclimate.data.numbers import MISSING
from acclimate.deploy.export import symbolic as xp
from acclimate.deploy.export.symbolic import Symbol
from acclimate.modalities.tables import cells as read
from acclimate.modalities.tables.cells import SECONDS_A_DAY, YES_AND_NO, Column, TableFormat

MOST_ALTERNATIVES = 50
"""RE2 refuses an expression with several hundred long phrases."""
_SPACE = r"[\s\pZ]"


def feeds(cells: pd.DataFrame, layout: TableFormat, as_matrix: bool = False) -> dict[str, Any]:
    """Return the columns as a file takes them: strings, float32, or float64 seconds since 1970."""

    def fed(column: Column) -> np.ndarray:
        if column.dates:
            return (cells[column.name] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        kind, gap = (np.float32, np.nan) if column.categories is None else (object, "")
        return cells[column.name].astype(object).to_numpy(kind, na_value=gap)

    if as_matrix:
        return {"features": cells.to_numpy(np.float32)}
    return {column.name: fed(column) for column in layout.columns}


def from_matrix(inputs: Mapping[str, Symbol], layout: TableFormat) -> Symbol:
    """Encode (N, columns) numbers all at once, since such a table may be thousands wide."""
    numbers, medians = inputs["features"], np.array([column.median for column in layout.columns])
    is_missing = xp.isnan(numbers)
    filled = xp.where(is_missing, medians, numbers)
    both = xp.concat([filled, is_missing.astype(np.float32)], axis=1)
    order = [
        place + flag * len(medians)
        for place, column in enumerate(layout.columns)
        for flag in range(column.width)
    ]
    return both[:, order]


def from_columns(inputs: Mapping[str, Symbol], layout: TableFormat) -> Symbol:
    """Encode an (N,) input for each column, of the types that `feeds` gives."""
    blocks = []
    for column in layout.columns:
        cells = inputs[column.name]
        if column.categories is not None:
            blocks.append(_one_hot(cells, column.categories, layout.matches_spellings))
        else:
            values = xp.floor(cells) / SECONDS_A_DAY if column.dates else cells
            blocks += [feature[:, None] for feature in column.features(values)]
    return xp.concat([block.astype(np.float32) for block in blocks], axis=1)


def _one_hot(cells: Symbol, categories: tuple[str, ...], loosely: bool) -> Symbol:
    """Find each bit of the category's number, which takes far fewer expressions than one each."""
    patterns, bits = spellings(categories, loosely), []
    for bit in range(len(categories).bit_length()):
        some = [pattern for number, pattern in enumerate(patterns, 1) if number >> bit & 1]
        for start in range(0, len(some), MOST_ALTERNATIVES):
            pattern = any_of(some[start : start + MOST_ALTERNATIVES])
            is_match = Symbol(regex_full_match(cells.variable, pattern=pattern))
            bits.append(is_match.astype(np.float32) * 2**bit)
    return sum(bits[1:], bits[0])[:, None] == np.arange(1, len(categories) + 1)


# The spellings that count as each category, in RE2's syntax


def spellings(categories: tuple[str, ...], loosely: bool) -> list[str]:
    """Return an expression for each category that matches what `positions_among` does.

    No cell fits two. Accents may be left off, but not added.
    """
    places, answers = read.loose_places(categories) if loosely else ({}, False)
    loose = {place: _loose_spellings(key, answers) for key, place in places.items()}
    patterns = []
    for place, category in enumerate(categories):
        forms = dict.fromkeys(unicodedata.normalize(form, category) for form in ("NFC", "NFD"))
        patterns.append("|".join([*map(_literal, forms), *loose.get(place, ())]))
    return patterns


def any_of(patterns: Iterable[str]) -> str:
    """Join expressions into one that ignores case and the spaces around a cell."""
    return rf"(?i){_SPACE}*(?:{'|'.join(patterns)}){_SPACE}*"


def _literal(text: str) -> str:
    escaped = "".join(
        c if c.isalnum() else _SPACE if c == " " else rf"\x{{{ord(c):x}}}" for c in text
    )
    return escaped.replace("ss", "(?:ss|ß)")  # Python folds it to two letters, and RE2 does not.


def _with_any_separators(key: str) -> str:
    """Allow spaces, hyphens and underscores between two letters, or a letter and a digit."""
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
    return [_with_any_separators(key)] if read.loose_key(key, answers) == key else []
