"""Recognising text in .txt files, lists of strings and a table's columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.inputs import Array, Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.labels import class_names
from acclimate.data.options import Reading
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader

# Which of a table's columns are free text, and whether that text is worth reading.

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


# Recognising text in .txt files, lists of strings and a table's columns.

COLUMN_CLAIM = 0.6
"""Above a plain table's."""


def _holds_strings(array: Array) -> bool:
    if array.key or len(array.shape) != 1 or array.dtype.kind not in "OU":
        return False
    return bool(pd.api.types.infer_dtype(array.load(), skipna=True) == "string")


def holds_text(container: Table | Array, reading: Reading) -> bool:
    if isinstance(container, Array):
        return _holds_strings(container)
    reader = TextReader()
    return bool(reader._listed(container) or reader._has_useful_text(container, reading))


class TextReader(Reader):
    kind, called, noun = "text", "text", "texts"
    suffixes = frozenset({".txt"})
    item_in_each_row = True

    def _listed(self, table: Table) -> Manifest | None:
        """The .txt files that a column names, unless the table holds the text itself."""
        listed = table.listed_files(self.suffixes)
        return (
            listed
            if listed and not (table.has_features or free_text_columns(table.frame))
            else None
        )

    def _has_useful_text(self, table: Table, reading: Reading) -> bool:
        if table.labels is None:
            return False
        labels = class_names(table.labels, len(table.frame), table.name)
        useful, useless = useful_columns(table.frame, labels, reading.categorical)
        if useless:
            warn(
                f"Not reading columns of {table.name} as free text, since their words say nothing "
                f"about the class: {listing(useless)}. To insist, pass --text-column."
            )
        return bool(useful)

    def read(self, container: Container, reading: Reading) -> Items | None:
        items = self._items(container, reading)
        return None if items is None else replace(items, encoding=reading.encoding)

    def _items(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        if isinstance(container, Manifest):
            return container.listed(self.kind) if container.share(self.suffixes) else None
        if isinstance(container, Table):
            listed = None if reading.text_columns else self._listed(container)
            return (
                listed.listed(self.kind) if listed else container.items(self.kind, container.frame)
            )
        if not _holds_strings(container):
            return None
        texts = strings(pd.Series(container.load(), dtype=object))
        return container.items(self.kind, np.array(texts, object))

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.text.modality import Text

        return Text()


# Whether texts are English, and whether two domains share a language, from their words alone.

_LANGUAGES_WORD = re.compile(rf"[{UNSPACED}]|[^\W\d_{UNSPACED}]+")
WORDS_READ = 60
FUNCTION_WORDS = 0.15
"""Their least share of an English sentence. It is typically a half."""
LANGUAGES_SENTENCE_WORDS = 6
FOREIGN_TEXTS = 0.2
SHARED_WORDS = 0.4


def _words(text: str) -> list[str]:
    return _LANGUAGES_WORD.findall(text[: 10 * WORDS_READ].casefold())[:WORDS_READ]


def is_english(texts: Sequence[str]) -> bool:
    """False too for a mixture, and for bare keywords, whose language nothing gives away."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    marks = [[word in ENGLISH_STOP_WORDS for word in _words(text)] for text in texts]
    sentences = [text for text in marks if len(text) >= LANGUAGES_SENTENCE_WORDS]
    if len(sentences) < len(marks) / 4:
        sentences = [[mark for text in marks for mark in text] or [True]]
    return bool(np.mean([np.mean(text) < FUNCTION_WORDS for text in sentences]) < FOREIGN_TEXTS)


def _coverage(known: Counter[str], other: Counter[str]) -> float:
    """The share of `other`'s running words in `known`, against what its own domain would get."""
    expected = 1 - sum(count == 1 for count in known.values()) / max(1, known.total())
    found = sum(count for word, count in other.items() if word in known) / max(1, other.total())
    return found / expected if expected else 1


def share_words(source: Sequence[str], target: Sequence[str]) -> bool:
    """Two topics in one language share most running words, and two languages few."""
    ours, theirs = (Counter(w for text in side for w in _words(text)) for side in (source, target))
    return min(_coverage(ours, theirs), _coverage(theirs, ours)) >= SHARED_WORDS
