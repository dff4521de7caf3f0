"""ONNX operators as an expression, for the parts of an export that torch cannot state: strings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

OPSET = 20
"""The first with regular expressions."""
FLOAT = 1
"""ONNX's number for float32."""


@dataclass(frozen=True, eq=False)
class Fed:
    """An input of the file, with one value for each item."""

    name: str
    example: np.ndarray
    """Real values. Strings are objects."""


@dataclass(frozen=True, eq=False)
class Op:
    kind: str
    arguments: tuple["Term", ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


Term: TypeAlias = Op | Fed | np.ndarray | np.generic
"""NumPy values are constants."""


def op(kind: str, *arguments: Term, **attributes: Any) -> Op:
    return Op(kind, arguments, attributes)


def as_column(values: Term) -> Op:
    """(N,) of any type to float32 (N, 1)."""
    return op("Unsqueeze", op("Cast", values, to=FLOAT), np.array([1], np.int64))


@dataclass(frozen=True)
class Front:
    """Computes one argument of an exported module from inputs that take its place."""

    argument: str
    inputs: tuple[Fed, ...]
    value: Op
