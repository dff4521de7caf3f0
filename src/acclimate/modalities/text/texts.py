"""The string of each item, whether it came as a file, in a list or in a table's columns."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.prepare import Failures
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables.columns import match_columns
from acclimate.modalities.text.columns import sole_text_column, strings
from acclimate.modalities.text.tokens import MOST_CHARACTERS
from acclimate.runtime.progress import warn


def _read_file(path: Path) -> tuple[str, str | None]:
    """The text, or else why there is none."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS).strip()
    except UnicodeError:
        return "", "it is not UTF-8 text; save it as UTF-8"
    except OSError as error:
        return "", error.strerror
    if "\0" in text:
        return "", "it is not UTF-8 text; save it as UTF-8"
    return text, None if text else "it is empty"


def _joined_columns(frame: pd.DataFrame, columns: Sequence[str], table: str) -> list[str]:
    if not columns or (len(columns) == 1 == frame.shape[1]):
        names = [sole_text_column(frame, table)]
    else:
        names = list(match_columns(frame, list(columns), table).values())
    return ["\n".join(parts) for parts in zip(*(strings(frame[n]) for n in names), strict=True)]


def texts_of(items: Items, columns: Sequence[str]) -> tuple[list[str], Failures]:
    """`columns` are the source's text columns. A file that fails gives an empty string."""
    if isinstance(items.content, list):
        read = [_read_file(path) for path in items.content]
        return [text for text, _ in read], {n: why for n, (_, why) in enumerate(read) if why}
    if isinstance(items.content, pd.DataFrame):
        texts = _joined_columns(items.content, columns, items.name)
    else:
        texts = strings(pd.Series(items.content, dtype=object))
    return [text.replace("\r\n", "\n").strip()[:MOST_CHARACTERS] for text in texts], {}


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
