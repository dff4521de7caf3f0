"""A stand-in for a GPU, so that a tensor on the wrong device fails a test on any machine.

Values are real and are computed on the CPU. A tensor is "on the device" if its storage is marked,
so views and parameters follow their data. Such a tensor reports the device's type, and torch's
Python functions refuse what the real device refuses. The device's own kernels are not tested.
"""

import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # It lists torch's functions on import, and must not find the stand-ins.
from torch import Tensor
from torch.overrides import TorchFunctionMode

CROSS_DEVICES = {"copy_", "view_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type"}
MISSING_ON_MPS = {"linalg_matrix_exp", "matrix_exp"}
"""In torch 2.11. Only operators that acclimate has had a use for are listed."""


def _tensors(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif type(value) in (Tensor, torch.nn.Parameter):  # Export's own tensors hold no values.
            yield value


def _is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_device")


class _Device(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.device = kind, torch.device(kind, 0)
        self.is_first_thread = threading.current_thread() is threading.main_thread()

    def marked(self, result):
        for tensor in _tensors([result]):
            if self.kind == "mps" and not self.is_first_thread:
                raise RuntimeError("MPS can end the process if two threads use it.")
            if self.kind == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("MPS does not support float64.")
            tensor.untyped_storage().is_on_device = True
        return result

    def moved(self, tensor, *arguments, copy=False, **options):
        """`Tensor.to`. Crossing between the devices always makes a copy."""
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        was_on_device = _is_on_device(tensor)
        to_device = was_on_device if device is None else device.type == self.kind
        if arguments and isinstance(arguments[0], Tensor):
            to_device = _is_on_device(arguments[0])
        result = tensor.to(
            "cpu" if to_device else device,
            dtype,
            copy=copy or to_device != was_on_device,
            memory_format=options.get("memory_format", torch.preserve_format),
        )
        return self.marked(result) if to_device else result

    def check(self, name, tensors, options):
        """Raise what the device would for a call in which some of `tensors` are on it."""
        if name in ("numpy", "__array__", "pin_memory", "__reduce_ex__"):
            raise TypeError(f"{name} needs a tensor on the CPU, and this one is on {self.kind}.")
        if self.kind == "mps" and name in MISSING_ON_MPS:
            raise NotImplementedError(f"{name} is not implemented for MPS.")
        if options.get("generator") is not None:
            raise RuntimeError(f"{name} on {self.kind} was given a generator of the CPU.")
        if name in ("__getitem__", "__setitem__") and _is_on_device(tensors[0]):
            tensors = [one for one in tensors if one.is_floating_point()]  # Indices may cross.
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        for place, tensor in enumerate(tensors):
            is_number = tensor.ndim == 0 and not (is_in_place and place == 0)
            if not (_is_on_device(tensor) or is_number):
                raise RuntimeError(f"{name} was given tensors on both {self.kind} and the CPU.")

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        tensors = list(_tensors([*arguments, *options.values()]))
        if name in ("to", "cpu") and tensors and tensors[0] is arguments[0]:
            return self.moved(*arguments, *(["cpu"] if name == "cpu" else []), **options)
        if name != "_parse_to" and options.get("device") is not None:
            if torch.device(options["device"]).type != self.kind:
                return function(*arguments, **options)
            self.check(name, [], options)
            result = function(*arguments, **options | {"device": "cpu"})
            return self.marked(result.clone() if name in ("as_tensor", "asarray") else result)
        if name in CROSS_DEVICES or not any(map(_is_on_device, tensors)):
            return arguments[0] if name == "pin_memory" else function(*arguments, **options)
        if name == "__get__":
            facts = {"device": self.device, "is_cpu": False, f"is_{self.kind}": True}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if name == "numpy" and options.get("force"):
            return function(*arguments, **options).copy()
        self.check(name, tensors, options)
        return self.marked(function(*arguments, **options))


def _is_available():
    """Only acclimate is told of the device. Other libraries would remember it after the test."""
    return sys._getframe(1).f_globals["__name__"].startswith("acclimate")


def _stand_ins(kind):
    """For the functions of torch that would look for the hardware."""
    stream = SimpleNamespace(synchronize=lambda: None)
    generator = torch.Generator()  # It only keeps the state. All draws are made by the CPU's.
    shared = {
        f"torch.{kind}.manual_seed": generator.manual_seed,
        f"torch.{kind}.get_rng_state": lambda _=None: generator.get_state(),
        f"torch.{kind}.set_rng_state": lambda state, _=None: generator.set_state(state),
        "torch.accelerator.synchronize": lambda _=None: None,
    }
    if kind == "mps":
        return shared | {"torch.mps.is_available": _is_available}
    return shared | {
        "torch.cuda.is_available": _is_available,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.Stream.__new__": lambda *_: stream,
        "torch.Tensor.record_stream": lambda *_: None,
        "torch.cuda.default_stream": lambda _: stream,
        "torch.cuda.stream": nullcontext,
    }


@contextmanager
def simulated(kind):
    """Make this machine seem to have a device of `kind`, "cuda" or "mps", in every thread."""

    def run(thread, original=threading.Thread.run):
        with _Device(kind):
            original(thread)

    def autocast(self, device_type, *arguments, original=torch.autocast.__init__, **options):
        original(self, "cpu" if device_type == kind else device_type, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, _Device(kind):
        for name, function in _stand_ins(kind).items():
            patch.setattr(name, function)
        patch.setattr(threading.Thread, "run", run)
        patch.setattr(torch.autocast, "__init__", autocast)
        yield
