"""The string of each item, whether it came as a file, in a list or in a table's columns."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.data.files import encodings
from acclimate.data.items import Items
from acclimate.data.prepare import Failures
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables.columns import match_columns
from acclimate.modalities.text.columns import sole_text_column, strings
from acclimate.modalities.text.tokens import MOST_CHARACTERS
from acclimate.runtime.progress import warn


def _read_files(paths: list[Path], name: str, stated: str | None) -> tuple[list[str], Failures]:
    texts, failures, guessed = [""] * len(paths), Failures(), {}
    for place, path in enumerate(paths):
        try:
            with path.open("rb") as file:
                content = file.read(4 * MOST_CHARACTERS)
        except OSError as error:
            failures[place] = str(error.strerror)
            continue
        encoding = encodings.encoding_of(content, stated)
        texts[place] = content.decode(encoding, "replace") if encoding else ""
        if not texts[place].strip():
            failures[place] = "it is empty" if encoding or not content else "it is not text"
        elif encodings.is_guess(str(encoding), stated):
            guessed[path.name] = texts[place]
    if guessed:
        words = encodings.telling_words(" ".join(islice(guessed.values(), 100)))
        warn(
            f"Files in {name} are not UTF-8, so their encoding is a guess: {listing(guessed, 3)}. "
            f"They have {words}. {encodings.ADVICE}"
        )
    return texts, failures


def _joined_columns(frame: pd.DataFrame, columns: Sequence[str], table: str) -> list[str]:
    if not columns or (len(columns) == 1 == frame.shape[1]):
        names = [sole_text_column(frame, table)]
    else:
        names = list(match_columns(frame, list(columns), table).values())
    return ["\n".join(parts) for parts in zip(*(strings(frame[n]) for n in names), strict=True)]


def texts_of(items: Items, columns: Sequence[str]) -> tuple[list[str], Failures]:
    """`columns` are the source's text columns. A file that fails gives an empty string."""
    failures: Failures = {}
    if isinstance(items.content, list):
        texts, failures = _read_files(items.content, items.name, items.encoding)
    elif isinstance(items.content, pd.DataFrame):
        texts = _joined_columns(items.content, columns, items.name)
    else:
        texts = strings(pd.Series(items.content, dtype=object))
    return [text.replace("\r\n", "\n").strip()[:MOST_CHARACTERS] for text in texts], failures


def report_empty(items: Items, texts: list[str], failures: Failures) -> None:
    """Empty rows are kept, so that results stay in step with the user's rows."""
    empty = [place for place, text in enumerate(texts) if not text and place not in failures]
    if len(empty) == len(texts):
        raise AcclimateError(f"Every text in {items.name} is empty: ids {listing(items.ids)}.")
    if empty:
        ids = np.asarray(items.ids)[empty]
        warn(
            f"{len(empty)} of {len(items)} texts in {items.name} are empty: ids "
            f"{listing(ids, 10)}. They are kept, but any prediction for them is only a guess."
        )
