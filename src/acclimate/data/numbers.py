"""Reading numbers as people write them: $1,200, 12,5 %, (3.2), 61 kg, <5, unknown.

This is the one place that decides whether a cell is a number, a gap (a missing value) or a word.
Arrow does the work on whole columns, so the patterns are in RE2's syntax.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from acclimate.console import warn

MISSING = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "<na>", "\\n", "undefined"),
    *("?", "-", "--", "–", "—", ".", "(blank)", "missing", "unknown", "unk"),
    *("not available", "not applicable"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
)
_USUAL_GAPS = pa.array(["", "NA", "N/A", "null", "NULL", "?"])
_CURRENCY = r"(?:[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy|inr|rs\.?|kr\.?)"
_PARTS = (
    rf"^(?P<bound>[<>≤≥~]=?)? ?(?P<before>[-+]?)(?P<currency>{_CURRENCY}?) ?(?P<after>[-+(]?)"
    rf"(?P<inner>{_CURRENCY}?)(?P<digits>\d(?:[\d.,' ]*\d)?\.?|[.,]\d+)(?P<exponent>e[-+]?\d+)?"
    r"(?P<unit> ?(?:[%‰]|\p{Sc}|[°/\pL](?:[\pL°/^*·.]*|[\pL°/^*·]*[23]))?)"
    r"(?P<end>[-+)]?)$"
)
_WITH_MARK = {
    ".": r"^(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?$",
    ",": r"^(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?$",
}
FEW_ROWS = 200
"""The fewest rows that still show what a column holds, and how it is written."""


@dataclass(frozen=True)
class Numbers:
    """A column, read as numbers."""

    values: np.ndarray
    """NaN for gaps and for words."""
    is_word: np.ndarray
    """Whether each cell is neither a number nor a gap."""
    units: tuple[str, ...] = ()
    has_bounds: bool = False
    """Some cells are like <5 or 3+, and their value is the bound."""
    decimal_mark: str = ""
    """Empty unless the cells show it."""
    guessed: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The rows of cells such as 1,200, where nothing showed what the comma means."""


def is_text(cells: pd.Series) -> bool:
    """Return whether a column holds nothing but strings and gaps."""
    if cells.dtype == object:
        return pd.api.types.infer_dtype(cells) in ("string", "empty")
    return bool(pd.api.types.is_string_dtype(cells.dtype))


def as_arrow(cells: pd.Series) -> pa.Array:
    """Return the cells as text, with gaps empty."""
    text = pa.array(cells.astype(pd.StringDtype("pyarrow")))
    return pc.fill_null(text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text, "")


def matching(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the cells in which the pattern is found."""
    return np.array(pc.match_substring_regex(text, pattern).fill_null(False), bool)


def folded(text: pa.Array) -> pa.Array:
    """Return the cells trimmed, in lower case and in one Unicode form, as in MISSING."""
    return pc.utf8_trim_whitespace(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")))


def _floats(text: pa.Array) -> np.ndarray:
    return np.array(pc.cast(text, pa.float64()))


def _split(text: pa.Array) -> dict[str, pa.Array]:
    """Return the named parts of each cell, all null where it is not a number."""
    text = pc.replace_substring(pc.replace_substring_regex(text, "[−–]", "-"), "’", "'")
    parts = pc.extract_regex(text, _PARTS)
    # A long word is no unit. Counting letters in _PARTS would make it far slower to compile.
    is_short = pc.match_substring_regex(pc.struct_field(parts, "unit"), "^ ?.{0,12}$")
    parts = pc.if_else(is_short, parts, None)
    return {part.name: cells for part, cells in zip(parts.type, parts.flatten(), strict=True)}


def _shown_mark(fits_point: np.ndarray, fits_comma: np.ndarray) -> str:
    """Return the decimal mark that more cells need, given which cells each mark can read."""
    points, commas = (fits_point & ~fits_comma).sum(), (fits_comma & ~fits_point).sum()
    return "," if commas > points else "." if points else ""


def decimal_mark_of(frame: pd.DataFrame) -> str:
    """Return the mark that most of a table's unambiguous numbers use, or "" if there are none."""
    sample = frame.iloc[:FEW_ROWS, :FEW_ROWS]
    columns = [as_arrow(cells) for _, cells in sample.items() if is_text(cells)]
    if not columns:
        return ""
    text = pa.concat_arrays(columns)
    needs_point = matching(text, r"^-?\d+\.(?:\d\d?|\d{4,})$")  # 1.234 may be over a thousand.
    if needs_point.any() and not matching(text, r",|\..*\.").any():
        return "."  # Nothing speaks for a comma, so the cells need not be taken apart.
    digits = _split(pc.utf8_lower(text))["digits"]
    return _shown_mark(*(matching(digits, pattern) for pattern in _WITH_MARK.values()))


def warn_of_unclear_points(rows: pa.Table, name: str) -> None:
    """Warn if every number with a separator is like 7.688, in a file separated by semicolons.

    Such files mostly come from countries where that means over seven thousand.
    """
    text = pa.chunked_array([part for column in rows.columns for part in column.chunks], "string")
    separated = text.filter(matching(text, r"^-?\d*(?:\.\d{3})*[.,]\d+$"))
    if len(separated) and matching(separated, r"^-?[1-9]\d{0,2}\.\d{3}$").all():
        warn(
            f"Numbers such as {separated[0]} in {name} are ambiguous. The point is read as a "
            "decimal point, unless the source has decimal commas. If it separates thousands, save "
            "the file without thousands separators."
        )


def _bare_numbers(text: pa.Array, mark: str) -> Numbers | None:
    """Read a column quickly, if it has nothing but bare numbers and the usual gaps."""
    text = pc.if_else(pc.is_in(text, _USUAL_GAPS), None, text)
    if mark == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        _floats(text[:FEW_ROWS])  # Arrow reads to the end before it reports a failure.
        return Numbers(_floats(text), np.zeros(len(text), bool), decimal_mark=mark)
    except pa.ArrowInvalid:
        return None


def _units(parts: dict[str, pa.Array], is_number: np.ndarray) -> tuple[str, ...]:
    written = {
        unit.strip(" .")
        for place in ("currency", "inner", "unit")
        for unit in pc.unique(parts[place].filter(pa.array(is_number))).to_pylist()
    }
    # 1 year and 2 years share a unit; m and ms do not.
    return tuple(sorted({u.removesuffix("s") if len(u) > 2 else u for u in written} - {""}))


def _formatted_numbers(text: pa.Array, mark: str) -> Numbers:
    """Read a column with signs, separators, units, bounds or words, each distinct cell once."""
    distinct = pc.dictionary_encode(text)
    rows, text = distinct.indices.to_numpy(), folded(distinct.dictionary)
    parts = _split(text)
    digits = parts["digits"]
    fits_point, fits_comma = (matching(digits, pattern) for pattern in _WITH_MARK.values())
    is_number = fits_point | fits_comma
    is_number &= matching(parts["after"], r"\(") == matching(parts["end"], r"\)")
    is_lettered = matching(parts["unit"], r"^\pL$")
    if (is_number & matching(parts["unit"], "^$")).any():
        is_number &= ~is_lettered  # Among bare numbers, 2b is a code and 5k another scale.

    units = _units(parts, is_number)
    shown = _shown_mark(fits_point & is_number, fits_comma & is_number)
    mark = shown or mark or ("." if {"$", "£"} & set(units) else "")
    by_comma = fits_comma & (~fits_point | (mark == ","))
    bare = pc.if_else(
        by_comma,
        pc.replace_substring(pc.replace_substring_regex(digits, "[.' ]", ""), ",", "."),
        pc.replace_substring_regex(digits, "[,' ]", ""),
    )
    bare = pc.binary_join_element_wise(bare, parts["exponent"], pa.scalar("", bare.type))
    values = _floats(pc.if_else(is_number, bare, None))
    values[np.any([matching(parts[at], r"[-(]") for at in ("before", "after", "end")], 0)] *= -1
    for pattern, value in (("true", 1), ("false", 0), ("[-+]?inf(inity)?", np.inf)):
        values[matching(text, f"^{pattern}$")] = value

    is_word = np.isnan(values) & ~np.array(pc.is_in(text, pa.array(MISSING)), bool)
    is_bound = matching(parts["bound"], ".") | matching(parts["end"], r"\+")
    is_guess = is_number & fits_point & fits_comma & matching(digits, ",") & (not mark)
    has_bounds, guessed = bool((is_bound & is_number).any()), np.flatnonzero(is_guess[rows])
    return Numbers(values[rows], is_word[rows], units, has_bounds, mark, guessed)


def read_numbers(cells: pd.Series, mark: str = "") -> Numbers:
    """Read a column of any type. `mark` is the decimal mark to assume if its cells show none."""
    if cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    if pd.api.types.is_numeric_dtype(cells):
        return Numbers(cells.to_numpy(np.float64, na_value=np.nan), np.zeros(len(cells), bool))
    text = as_arrow(cells)
    return _bare_numbers(text, mark) or _formatted_numbers(text, mark)
