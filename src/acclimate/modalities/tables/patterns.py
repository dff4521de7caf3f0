"""The spellings that count as each category, as regular expressions in RE2's syntax."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from acclimate.data.numbers import MISSING
from acclimate.modalities.tables.categories import YES_AND_NO, loose_key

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
