"""Text as the user gives it: which columns hold it, the string of each item, and its language.

Importing this module imports neither tokenizers nor torch.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data import table_files
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Failures, Items
from acclimate.data.labels import class_names
from acclimate.data.options import Reading
from acclimate.data.tables import ROWS_SAMPLED, find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader, Shown
from acclimate.modalities.files import Unreadable, as_objects, decode_each
from acclimate.modalities.tables.encoding import match_columns
from acclimate.modalities.tables.learning import beats_chance
from acclimate.modalities.tables.modality import row_cells

# Which of a table's columns are free text, and whether that text is worth reading

MOST_CELLS, FEWEST_ROWS = 100_000, 30
"""Every table is searched for free text. To keep that quick, fewer rows of a wide one are read."""
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, which put no spaces between words."""
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|(?<!\S)[^\w\s]*[^\W\d_]\S*")
PHRASE_WORDS, SENTENCE_WORDS = 3, 6
MANY_VALUES, FEW_VALUES = 100, 12


def strings(cells: pd.Series) -> list[str]:
    """Return the cells as text, empty where missing.

    Half of a surrogate pair, which no tokenizer takes, becomes "?".
    """
    return [
        "" if missing else str(cell).encode(errors="replace").decode()
        for cell, missing in zip(cells, cells.isna(), strict=True)
    ]


def _sample(count: int) -> np.ndarray:
    """Return the positions of some of `count` rows. They are the same every time."""
    return numpy_generator("text columns").choice(count, min(count, ROWS_SAMPLED), replace=False)


def _is_free_text(name: str, cells: np.ndarray, alone: bool) -> bool:
    """Return whether a column is free text. Categories may be phrases too, but they repeat."""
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
    """Return the names of the columns that look like free text."""
    rows = _sample(len(frame))[: max(FEWEST_ROWS, MOST_CELLS // max(1, frame.shape[1]))]
    worded = frame.iloc[rows, [dtype.kind == "O" for dtype in frame.dtypes]]
    return [
        name
        for name, cells in zip(worded.columns, worded.to_numpy(object).T, strict=True)
        if _is_free_text(name, cells, alone=frame.shape[1] == 1)
    ]


def _predicts_class(cells: pd.Series, labels: np.ndarray) -> bool:
    """Return whether the classes' mean TF-IDF vectors lie further apart than by chance.

    No classifier is fitted, so the test holds for few rows and for rare classes.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    index = _sample(len(cells))
    classes = pd.factorize(labels[index])[0]
    words = TfidfVectorizer(token_pattern=rf"[{UNSPACED}]|[^\W{UNSPACED}]+", binary=True, min_df=2)
    try:
        vectors = words.fit_transform([text[:4000] for text in strings(cells.iloc[index])])
    except ValueError:  # No word occurs twice.
        return False

    def spread(numbers: np.ndarray) -> float:
        weights = np.bincount(numbers)[numbers] ** -0.5
        members = scipy.sparse.csr_matrix((weights, (numbers, np.arange(len(numbers)))))
        return float((members @ vectors).power(2).sum())

    return beats_chance(spread, classes, numpy_generator("text columns", "chance"))


def useful_columns(
    frame: pd.DataFrame, labels: np.ndarray, categorical: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the free-text columns to read, and those that would only add noise to the others."""
    free = [name for name in free_text_columns(frame) if not is_among(name, categorical)]
    if len(free) == 1 and (frame.shape[1] == 1 or free[0].casefold() == "text"):
        return free, []
    useful = [name for name in free if _predicts_class(frame[name], labels)]
    if not useful and len(free) == frame.shape[1]:
        return free, []
    return useful, [name for name in free if name not in useful]


def _lists_text_files(table: Table) -> bool:
    """Return whether a column names .txt files, and the table has little else to learn from."""
    is_listing = table.listed_files(TextReader.suffixes) is not None
    return is_listing and not (table.has_features or free_text_columns(table.frame))


def holds_text(container: Table | Array, reading: Reading) -> bool:
    """Return whether an array holds strings, or a table lists texts or has some that are of use."""
    if isinstance(container, Array):
        may_hold = not container.key and len(container.shape) == 1 and container.dtype.kind in "OU"
        return may_hold and pd.api.types.infer_dtype(container.load(), skipna=True) == "string"
    if (is_listing := _lists_text_files(container)) or container.labels is None:
        return is_listing
    labels = class_names(container.labels, len(container.frame), container.name)
    useful, useless = useful_columns(container.frame, labels, reading.categorical)
    if useless:
        warn(
            f"Not reading columns of {container.name} as free text, since their words say nothing "
            f"about the class: {listing(useless)}. To read them anyway, pass --text-column."
        )
    return bool(useful)


class TextReader(Reader):
    kind, called, noun = "text", "text", "texts"
    suffixes = frozenset({".txt"})
    item_in_each_row = True

    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        if isinstance(container, Table):
            if not reading.text_columns and _lists_text_files(container):
                return self.listed_in(container)
            return container.items(self.kind, container.frame)
        if not holds_text(container, reading):
            return None
        texts = strings(pd.Series(container.load(), dtype=object))
        return container.items(self.kind, as_objects(texts))

    def show(self, items: Items, position: int) -> Shown:
        if isinstance(frame := items.content, pd.DataFrame) and frame.shape[1] > 1:
            return Shown(cells=row_cells(frame, position))
        (text,), failures = texts_of(items.select(np.array([position])), ())
        if failures:
            return Shown(text=f"This text can no longer be read: {failures[0]}.")
        return Shown(text=text or "(empty)")

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.text.modality import Text

        return Text()


# The string of each item, whether it came as a file, in a list or in a table's columns

ROW_TOKENS = 1024
"""No part of a model reads more tokens of a text than this."""
MOST_CHARACTERS = 16 * ROW_TOKENS
"""A huge text is cut here before it is tokenised, to save time. No model reads this far."""


def _read_files(items: Items) -> tuple[list[str], Failures]:
    """Return the beginning of each file, and warn if an encoding had to be guessed."""
    guessed: dict[Path, str] = {}

    def read(path: Path) -> str:
        try:
            with path.open("rb") as file:
                content = file.read(4 * MOST_CHARACTERS)
        except OSError as error:
            raise Unreadable(error.strerror) from error
        encoding = table_files.encoding_of(content, items.encoding)
        if not (encoding and (text := content.decode(encoding, "replace")).strip()):
            raise Unreadable("it is empty" if encoding or not content else "it is not text")
        if table_files.is_guess(encoding, items.encoding):
            guessed[path] = text
        return text

    texts, failures = decode_each(items, np.arange(len(items)), read, "")
    if paths := sorted(guessed):
        words = table_files.telling_words(" ".join(guessed[path] for path in paths[:100]))
        warn(
            f"Files in {items.name} are not UTF-8, so their encoding is a guess: "
            f"{listing([path.name for path in paths], 3)}. They have {words}. {table_files.ADVICE}"
        )
    return texts, failures


def _text_columns(frame: pd.DataFrame, of_source: Sequence[str], table: str) -> list[str]:
    """Return the columns of a table that match the source's, which may have had no names."""
    if frame.shape[1] == 1 and len(of_source) <= 1:
        return list(frame.columns)
    if of_source:
        return list(match_columns(frame, list(of_source), table).values())
    found = [named] if (named := find_column(frame, "text")) else free_text_columns(frame)
    if len(found) != 1:
        raise AcclimateError(
            f"Cannot tell which column of {table} holds the text; it has "
            f"{listing(frame.columns)}. Name that column 'text'."
        )
    return found


def texts_of(items: Items, columns: Sequence[str]) -> tuple[list[str], Failures]:
    """Return each item's text, empty if its file fails. `columns` are the source's text columns."""
    content, failures = items.content, Failures()
    if isinstance(content, list):
        texts, failures = _read_files(items)
    elif isinstance(content, pd.DataFrame):
        cells = [strings(content[name]) for name in _text_columns(content, columns, items.name)]
        texts = ["\n".join(parts) for parts in zip(*cells, strict=True)]
    else:
        texts = strings(pd.Series(content, dtype=object))
    return [text.replace("\r\n", "\n").strip()[:MOST_CHARACTERS] for text in texts], failures


# Whether texts are English, and whether two domains share a language, from their words alone.

_LETTERS = re.compile(rf"[{UNSPACED}]|[^\W\d_{UNSPACED}]+")
WORDS_READ = 60
FUNCTION_WORDS = 0.15
"""An English sentence has at least this share of stop words. A half is typical."""
FOREIGN_TEXTS = 0.2
"""Texts do not count as English if this share of their sentences has too few stop words."""
SHARED_WORDS = 0.4


def _words(text: str) -> list[str]:
    return _LETTERS.findall(text[: 10 * WORDS_READ].casefold())[:WORDS_READ]


def is_english(texts: Sequence[str]) -> bool:
    """Return whether the texts are English. A mixture is not, and nor are bare keywords."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    marks = [[word in ENGLISH_STOP_WORDS for word in _words(text)] for text in texts]
    sentences = [text for text in marks if len(text) >= SENTENCE_WORDS]
    if len(sentences) < len(marks) / 4:
        sentences = [[mark for text in marks for mark in text] or [True]]
    return bool(np.mean([np.mean(text) < FUNCTION_WORDS for text in sentences]) < FOREIGN_TEXTS)


def _coverage(known: Counter[str], other: Counter[str]) -> float:
    """Return the share of `other`'s words that are in `known`.

    It is divided by the share that new texts from the domain of `known` would get.
    """
    expected = 1 - sum(count == 1 for count in known.values()) / max(1, known.total())
    found = sum(count for word, count in other.items() if word in known) / max(1, other.total())
    return found / expected if expected else 1


def share_words(source: Sequence[str], target: Sequence[str]) -> bool:
    """Return whether two domains share most of their running words, as in one language."""
    ours, theirs = (Counter(w for text in side for w in _words(text)) for side in (source, target))
    return min(_coverage(ours, theirs), _coverage(theirs, ours)) >= SHARED_WORDS
