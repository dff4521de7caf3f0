"""Which of a table's columns are free text, and whether that text is worth reading."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.

from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.runtime.seeding import numpy_generator

SAMPLE = 2000
MOST_CELLS, FEWEST_ROWS = 100_000, 30
"""Every table is searched for free text, so a wide one gives fewer rows."""
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, which put no spaces between words."""
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|(?<!\S)[^\w\s]*[^\W\d_]\S*")
PHRASE_WORDS, SENTENCE_WORDS = 3, 6
MANY_VALUES, FEW_VALUES = 100, 12
PERMUTATIONS, DEVIATIONS = 100, 4


def strings(cells: pd.Series) -> list[str]:
    """Empty where missing. Half of a surrogate pair, which no tokenizer takes, becomes "?"."""
    return [
        "" if missing else str(cell).encode(errors="replace").decode()
        for cell, missing in zip(cells, cells.isna(), strict=True)
    ]


def _sample(count: int) -> np.ndarray:
    return numpy_generator("text columns").choice(count, min(count, SAMPLE), replace=False)


def _is_free_text(name: str, cells: np.ndarray, alone: bool) -> bool:
    """Categories may be phrases too, but there are few of them and they repeat."""
    filled = [cell for cell in cells if isinstance(cell, str) and cell]
    distinct = set(filled)
    words = len(_WORD.findall(" ".join(cell[:500] for cell in distinct))) / max(1, len(distinct))
    if name.casefold() == "text" and words and (alone or words >= PHRASE_WORDS):
        return True
    if words >= SENTENCE_WORDS and len(distinct) > FEW_VALUES:
        return True
    varied = len(distinct) > min(MANY_VALUES, len(filled) / 2)
    return varied and words >= (1.5 if alone else PHRASE_WORDS)


def free_text_columns(frame: pd.DataFrame) -> list[str]:
    rows = _sample(len(frame))[: max(FEWEST_ROWS, MOST_CELLS // max(1, frame.shape[1]))]
    worded = frame.iloc[rows, [dtype.kind == "O" for dtype in frame.dtypes]]
    return [
        name
        for name, cells in zip(worded.columns, worded.to_numpy(object).T, strict=True)
        if _is_free_text(name, cells, alone=frame.shape[1] == 1)
    ]


def sole_text_column(frame: pd.DataFrame, table: str) -> str:
    """For a model whose source had no column names to go by."""
    if frame.shape[1] == 1:
        return str(frame.columns[0])
    found = [named] if (named := find_column(frame, "text")) else free_text_columns(frame)
    if len(found) != 1:
        raise AcclimateError(
            f"Cannot tell which column of {table} holds the text; it has "
            f"{listing(frame.columns)}. Name that column 'text'."
        )
    return found[0]


def stated_columns(frame: pd.DataFrame, names: Sequence[str], table: str) -> list[str]:
    found = {name: find_column(frame, name) for name in names}
    if missing := [name for name, column in found.items() if column is None]:
        raise AcclimateError(
            f"--text-column names {listing(missing)}, but besides the label {table} has only "
            f"{listing(frame.columns, 10)}."
        )
    return list(dict.fromkeys(map(str, found.values())))


def tells_class(cells: pd.Series, labels: np.ndarray) -> bool:
    """Whether the classes' mean TF-IDF vectors lie further apart than shuffled labels put them.

    No classifier is fitted, so the test holds for few rows and for rare classes.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    index = _sample(len(cells))
    classes = pd.factorize(labels[index])[0]
    pattern = rf"[{UNSPACED}]|[^\W{UNSPACED}]+"
    try:
        vectors = TfidfVectorizer(token_pattern=pattern, binary=True, min_df=2).fit_transform(
            [text[:4000] for text in strings(cells.iloc[index])]
        )
    except ValueError:  # No word occurs twice.
        return False

    def spread(numbers: np.ndarray) -> float:
        weights = np.bincount(numbers)[numbers] ** -0.5
        members = scipy.sparse.csr_matrix((weights, (numbers, np.arange(len(numbers)))))
        return float((members @ vectors).power(2).sum())

    generator = numpy_generator("text columns", "chance")
    chance = [spread(generator.permutation(classes)) for _ in range(PERMUTATIONS)]
    return bool(spread(classes) > np.mean(chance) + DEVIATIONS * np.std(chance) + 1e-9)


def useful_columns(
    frame: pd.DataFrame, labels: np.ndarray, categorical: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """The free-text columns to read, and those that would only add noise to the other columns."""
    free = [name for name in free_text_columns(frame) if not is_among(name, categorical)]
    if len(free) == 1 and (frame.shape[1] == 1 or free[0].casefold() == "text"):
        return free, []
    useful = [name for name in free if tells_class(frame[name], labels)]
    if not useful and len(free) == frame.shape[1]:
        return free, []
    return useful, [name for name in free if name not in useful]
