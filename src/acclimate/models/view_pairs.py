"""The features of a sample of items, each as it is and under one family of views."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ViewPairs:
    plain: np.ndarray
    """(N, D)."""
    viewed: np.ndarray
    """(N, D), of the same items."""
    in_target: np.ndarray
    """A mask. The others are the source's."""

    @classmethod
    def join(cls, parts: Iterable["ViewPairs"]) -> "ViewPairs":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))


Families = Mapping[str, ViewPairs]
"""By the name of the family."""
