"""A copy of an estimator that skops can store, although it holds pandas or SciPy objects.

skops cannot write an Index, a Series or a SciPy distribution. It can write a call of a class, so
each such object is replaced by the call that builds it again. The result is an ordinary skops file.
"""

import copy
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats.distributions import rv_frozen

from acclimate.learners.own.parts import parts_of

CALLED = frozenset(
    {
        "builtins.dict",
        "pandas.CategoricalDtype",
        "pandas.DataFrame",
        "pandas.Index",
        "pandas.Series",
        "pandas.api.types.pandas_dtype",
    }
)
"""What the calls name, besides the distributions of `scipy.stats`."""


def _call(name: str, *arguments: Any) -> Any:
    """Return an object that skops writes as a call of `name`, with these arguments."""
    module, _, attribute = name.rpartition(".")
    held = storable(arguments)
    members = {"__module__": module, "__reduce__": lambda self: (type(self), held)}
    return type(attribute, (), members)()


def _stand_in(part: Any) -> Any:
    """Return the call that builds `part`, or None if skops can write it as it is."""
    if isinstance(part, pd.Index):
        return _call("pandas.Index", part.tolist(), part.dtype, False, part.name)
    if isinstance(part, pd.Series):
        return _call("pandas.Series", part.tolist(), part.index, part.dtype, part.name)
    if isinstance(part, pd.DataFrame):
        return _call("pandas.DataFrame", list(map(list, part.to_numpy())), *part.axes)
    if isinstance(part, pd.CategoricalDtype):
        return _call("pandas.CategoricalDtype", part.categories, part.ordered)
    if isinstance(part, pd.api.extensions.ExtensionDtype):
        return _call("pandas.api.types.pandas_dtype", str(part))
    if isinstance(part, rv_frozen):
        shapes, location, scale = part.dist._parse_args(*part.args, **part.kwds)
        scales = [scale] if hasattr(part, "pdf") else []  # A discrete one takes none.
        return _call(f"scipy.stats.{part.dist.name}", *shapes, location, *scales)
    if type(part) is dict and any(map(_is_misread_as_key, part)):
        return _call("builtins.dict", list(part.items()))
    return None


def _is_misread_as_key(key: Any) -> bool:
    """skops writes a key as text, from which False comes back as True."""
    return isinstance(key, bool) or not isinstance(key, str | int | float | np.number)


def _own_methods(part: Any) -> list[str]:
    """HistGradientBoosting's early stopping leaves one among its attributes, which is a cycle."""
    attributes = getattr(part, "__dict__", {}).items()
    return [
        name
        for name, value in attributes
        if getattr(value, "__self__", None) is part and value.__name__ == name
    ]


def storable(estimator: Any) -> Any:
    """Return the estimator itself, or a copy with stand-ins. The original is never changed."""
    stand_ins: dict[int, Any] = {}

    def is_replaced(part: Any) -> bool:
        if (stand_in := _stand_in(part)) is not None:
            stand_ins[id(part)] = stand_in
        return stand_in is not None

    cyclic = [part for part in parts_of(estimator, is_replaced) if _own_methods(part)]
    if not (stand_ins or cyclic):
        return estimator
    copies = dict(stand_ins)  # deepcopy takes what it finds here for an object's copy.
    copied = copy.deepcopy(estimator, copies)
    for part in cyclic:
        for name in _own_methods(part):
            delattr(copies[id(part)], name)
    return copied
