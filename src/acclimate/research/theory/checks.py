"""Range checks whose messages name the parameter and its allowed values."""

import math
from numbers import Integral, Real

from acclimate.errors import AcclimateError

# Past these scales the losses cancel to rounding error in double precision.
SMALLEST_SCALE = 1e-6
LARGEST_SCALE = 1e4
# The most numbers one simulated array may hold (400 MB).
LARGEST_ARRAY = 50_000_000


def check_count(name: str, value: int, low: int = 1, high: float = math.inf, why: str = "") -> None:
    given: object = value
    if not isinstance(given, Integral) or not low <= value <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        reason = f" ({why})" if why else ""
        raise AcclimateError(f"{name} is {value}. Use a whole number {allowed}{reason}.")


def check_scale(name: str, value: float, *, allow_zero: bool = False) -> None:
    given: object = value
    low = 0.0 if allow_zero else SMALLEST_SCALE
    if not isinstance(given, Real) or not low <= value <= LARGEST_SCALE:
        raise AcclimateError(f"{name} is {value}. Use a number from {low:g} to {LARGEST_SCALE:g}.")


def check_fits_in_memory(name: str, rows: int, columns: int) -> None:
    check_count(name, rows, 0, LARGEST_ARRAY // columns, "more would not fit in memory")
