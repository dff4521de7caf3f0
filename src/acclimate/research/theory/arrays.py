"""The lab's array type. Everything is double precision."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]


def unit(vector: Array) -> Array:
    return vector / float(np.linalg.norm(vector))
