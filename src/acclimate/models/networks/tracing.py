"""A module of the user's own, stored as a list of PyTorch's operators.

A run must open without the user's code and without unpickling anything. `torch.export` finds the
operators, but its own files are pickles, and are tied to one release.
"""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.errors import explained

ON_SIZES = {
    name: getattr(operator, name)
    for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ge")
} | {name: getattr(torch, name) for name in ("sym_float", "sym_int", "sym_max", "sym_min")}
Constant = torch.dtype | torch.memory_format | torch.layout


@cache
def _operator(name: str) -> Any:
    """Return an operator by its stored name. A run may be a stranger's, so none may touch files."""
    if name in ON_SIZES:
        return ON_SIZES[name]
    library, packet, overload = [*name.split("."), "", ""][:3]
    found: Any = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if library != "aten" or not hasattr(found, "_schema") or "filename" in str(found._schema):
        raise ValueError(f"the operator {name} is not supported")
    return found


def _to_json(value: Any) -> Any:
    """Return an operator's argument as JSON."""
    if isinstance(value, torch.fx.Node):
        return {"node": value.name}
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, torch.device):
        return {"device": ""}
    if isinstance(value, Constant):
        return {"torch": str(value).removeprefix("torch.")}
    return {"float": str(value)} if isinstance(value, float) else value  # JSON has no infinity.


def _from_json(value: Any, known: dict[str, Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_from_json(part, known, device) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, text),) = value.items()
    if kind == "torch" and isinstance(constant := getattr(torch, text, None), Constant):
        return constant
    return known[text] if kind == "node" else device if kind == "device" else float(text)


def trace(trunk: nn.Module, inputs: Sequence[Tensor], name: str) -> dict[str, Any]:
    """Return what `Traced` needs to do the work of `trunk`, and to hold `trunk.network`'s weights.

    Token numbers may have any length, and a batch any size.
    """
    axes = [0] if inputs[0].is_floating_point() else [0, 1]
    free = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in inputs)
    weights = trunk.get_submodule("network").state_dict(keep_vars=True)
    problem = (
        f"{name} cannot be stored in a run, because torch.export cannot follow it. Its forward "
        "method must accept any batch size. It must not use TorchScript, autocast, recurrent "
        "layers over texts, or branches that depend on the values in tensors."
    )
    with explained(problem), torch.no_grad():
        program = torch.export.export(trunk, tuple(inputs), dynamic_shapes=(free,))
        sources, steps = {}, []
        for spec in program.graph_signature.input_specs:
            if spec.target in program.constants:
                values = program.constants[spec.target]
                assert isinstance(values, Tensor)
                sources[spec.arg.name] = _to_json([values.tolist(), values.dtype])
            elif spec.target:
                sources[spec.arg.name] = spec.target.removeprefix("network.")
        for node in program.graph.nodes:
            called = str(node.target if hasattr(node.target, "_schema") else "")
            called = called or getattr(node.target, "__name__", "")
            if node.op == "call_function" and "_assert" not in called and _operator(called):
                keywords = {key: _to_json(value) for key, value in node.kwargs.items()}
                steps.append([node.name, called, _to_json(node.args), keywords])
    return {
        "weights": {
            key: [*_to_json([one.shape, one.dtype]), isinstance(one, nn.Parameter)]
            for key, one in weights.items()
        },
        "inputs": list(program.graph_signature.user_inputs),
        "sources": sources,
        "steps": steps,
        "output": program.graph_signature.user_outputs[0],
    }


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, _: Tensor) -> None:
        """Take inputs with any number of axes."""


class Traced(nn.Module):
    """Runs what `trace` wrote. It can be trained, though without the module's dropout.

    Batch normalisation becomes a layer again, so that its statistics can be measured anew.
    """

    def __init__(self, graph: dict[str, Any]) -> None:
        super().__init__()
        self.graph, self.norms, layers = graph, dict[str, str](), dict[str, nn.Module]()
        for name, called, arguments, _ in graph["steps"]:
            if called == "aten.batch_norm.default" and arguments[3]:
                path = str(graph["sources"].get(arguments[3]["node"])).rpartition(".")[0]
                if f"{path}.num_batches_tracked" in graph["weights"]:
                    layer = _BatchNorm(1, float(arguments[7]["float"]), affine=False)
                    self.norms[name], layers[path] = path, layer
        for name, (shape, dtype, is_trained) in graph["weights"].items():
            (*steps, key), owner = name.split("."), self.get_submodule("")
            for depth, step in enumerate(steps, 1):
                if not hasattr(owner, step):
                    owner.add_module(step, layers.get(".".join(steps[:depth]), nn.Module()))
                owner = owner.get_submodule(step)
            blank = torch.zeros(shape, dtype=_from_json(dtype, {}, torch.device("cpu")))
            setattr(owner, key, nn.Parameter(blank) if is_trained else nn.Buffer(blank))

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Any:
        graph, device, weights = self.graph, inputs.device, self.state_dict(keep_vars=True)
        known = dict(zip(graph["inputs"], (inputs, attention_mask), strict=False))
        for name, source in graph["sources"].items():
            if isinstance(source, str):
                known[name] = weights[source]
            else:
                values, dtype = _from_json(source, known, device)
                known[name] = torch.tensor(values, dtype=dtype, device=device)
        for name, called, arguments, keywords in graph["steps"]:
            stated = {key: _from_json(value, known, device) for key, value in keywords.items()}
            given = _from_json(arguments, known, device)
            if name in self.norms:
                known[name] = self.get_submodule(self.norms[name])(given[0])
            else:
                known[name] = _operator(called)(*given, **stated)
        return known[graph["output"]]
