"""Whether texts are English, and whether two domains share a language, from their words alone."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from acclimate.modalities.text.columns import UNSPACED

_WORD = re.compile(rf"[{UNSPACED}]|[^\W\d_{UNSPACED}]+")
WORDS_READ = 60
FUNCTION_WORDS = 0.15
"""Their least share of an English sentence. It is typically a half."""
SENTENCE_WORDS = 6
FOREIGN_TEXTS = 0.2
SHARED_WORDS = 0.4


def _words(text: str) -> list[str]:
    return _WORD.findall(text[: 10 * WORDS_READ].casefold())[:WORDS_READ]


def is_english(texts: Sequence[str]) -> bool:
    """False too for a mixture, and for bare keywords, whose language nothing gives away."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    marks = [[word in ENGLISH_STOP_WORDS for word in _words(text)] for text in texts]
    sentences = [text for text in marks if len(text) >= SENTENCE_WORDS]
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
