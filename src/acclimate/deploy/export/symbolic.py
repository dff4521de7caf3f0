"""Arrays whose arithmetic builds an ONNX graph, so that a NumPy formula can be exported as it is.

spox makes the nodes and infers their shapes. This module gives its operators the names of the array
API, as far as acclimate's formulas use it. Each becomes one node, which keeps the files small and
quick: ndonnx, which has the whole API, puts every matrix product inside a conditional subgraph.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import spox
from spox.opset.ai.onnx import v20 as op


def lifted(operator: Callable[..., spox.Var]) -> Callable[..., Any]:
    """Make one of spox's operators take symbols, and constants in the type of those symbols."""

    def call(*operands: Any, **attributes: Any) -> "Symbol":
        dtype = [one.dtype for one in operands if isinstance(one, Symbol)][-1]
        return Symbol(operator(*(_variable(one, dtype) for one in operands), **attributes))

    return call


def _variable(operand: Any, dtype: np.dtype) -> spox.Var | None:
    if operand is None or isinstance(operand, Symbol):
        return operand and operand.variable
    return op.const(operand, bool if np.asarray(operand).dtype == bool else dtype)


class Symbol:
    """An array that only the exported file will compute. Its first axis is the batch."""

    __array_ufunc__ = None
    """Makes NumPy leave `array * symbol` to this class."""
    library = sys.modules[__name__]
    """Where formulas find the functions that take symbols."""

    def __init__(self, variable: spox.Var) -> None:
        self.variable = variable
        self.dtype = variable.unwrap_tensor().dtype
        self.shape: Any = variable.unwrap_tensor().shape

    __add__ = __radd__ = lifted(op.add)
    __mul__ = __rmul__ = lifted(op.mul)
    __sub__, __rsub__ = lifted(op.sub), lifted(lambda right, left: op.sub(left, right))
    __truediv__, __rtruediv__ = lifted(op.div), lifted(lambda right, left: op.div(left, right))
    __pow__, __matmul__, __abs__ = lifted(op.pow), lifted(op.matmul), lifted(op.abs)
    __eq__, __ge__, __and__ = lifted(op.equal), lifted(op.greater_or_equal), lifted(op.and_)

    def __getitem__(self, key: Any) -> "Symbol":
        """Index the first axis by a symbol, or the second by anything that is constant."""
        if isinstance(key, Symbol):
            return Symbol(op.gather(self.variable, key.variable))
        _, columns = key
        if columns is None:
            return Symbol(op.unsqueeze(self.variable, op.const([1])))
        return Symbol(op.gather(self.variable, op.const(np.arange(self.shape[1])[columns]), axis=1))

    def astype(self, dtype: Any) -> "Symbol":
        return self if dtype == self.dtype else Symbol(op.cast(self.variable, to=dtype))

    def softmax(self, axis: int) -> "Symbol":
        return Symbol(op.softmax(self.variable, axis=axis))

    def topk(self, count: int) -> tuple["Symbol", ...]:
        return tuple(map(Symbol, op.top_k(self.variable, op.const([count]))))


exp, log, sqrt, sin, asinh, tanh = map(lifted, (op.exp, op.log, op.sqrt, op.sin, op.asinh, op.tanh))
floor, round, clip, isnan, where = map(lifted, (op.floor, op.round, op.clip, op.isnan, op.where))
minimum, maximum = lifted(lambda *both: op.min(both)), lifted(lambda *both: op.max(both))
logaddexp = lifted(lambda first, second: op.add(op.softplus(op.sub(first, second)), second))
full_like = lifted(lambda array, value: op.clip(array, value, value))


def asarray(values: np.ndarray) -> Symbol:
    return Symbol(op.const(values))


def concat(arrays: Iterable[Symbol], axis: int) -> Symbol:
    return Symbol(op.concat([array.variable for array in arrays], axis=axis))


def stack(arrays: Iterable[Symbol], axis: int) -> Symbol:
    assert axis == 1
    return concat([array[:, None] for array in arrays], axis)


def reshape(array: Symbol, shape: tuple[int, ...]) -> Symbol:
    return Symbol(op.reshape(array.variable, op.const(shape)))


def sum(array: Symbol, axis: int) -> Symbol:
    return Symbol(op.reduce_sum(array.variable, op.const([axis]), keepdims=0))


def mean(array: Symbol, axis: int) -> Symbol:
    return sum(array, axis) / array.shape[axis]
