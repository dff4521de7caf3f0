"""Every kind of head, and the description and values from which one is rebuilt."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.heads.gated import Gated
from acclimate.heads.gaussian_process import GaussianProcessHead
from acclimate.heads.kernel import KernelHead
from acclimate.heads.linear import BoundedLinear, Linear
from acclimate.heads.log_scale import LogScale
from acclimate.heads.mixture import Mixture
from acclimate.heads.open_set import Novelty, OpenSet
from acclimate.heads.own_scores import OwnScores
from acclimate.heads.residual import ResidualHead
from acclimate.heads.trees import TreeArrays, Trees

_HEADS: list[type[Head]] = [
    Linear,
    BoundedLinear,
    Trees,
    TreeArrays,
    KernelHead,
    LogScale,
    Gated,
    Mixture,
    GaussianProcessHead,
    Novelty,
    OpenSet,
    Blend,
    ResidualHead,
    OwnScores,
]
HEADS = {head.kind: head for head in _HEADS}


def description(head: Head) -> dict[str, Any]:
    return {"kind": head.kind, "parts": list(map(description, head.parts))}


def own_values(head: Head) -> dict[str, Any]:
    """Its arrays and texts, without its parts'."""
    named = {field.name: getattr(head, field.name) for field in fields(head)}
    return {name: value for name, value in named.items() if name != "parts" and value is not None}


def all_values(head: Head, prefix: str) -> dict[str, Any]:
    values = {prefix + name: value for name, value in own_values(head).items()}
    for number, part in enumerate(head.parts):
        values |= all_values(part, f"{prefix}parts.{number}.")
    return values


def rebuilt(described: Mapping[str, Any], values: Mapping[str, Any], prefix: str) -> Head:
    kind = HEADS[described["kind"]]
    parts = tuple(
        rebuilt(part, values, f"{prefix}parts.{number}.")
        for number, part in enumerate(described.get("parts", ()))
    )
    names = [field.name for field in fields(kind) if prefix + field.name in values]
    return kind(parts=parts, **{name: values[prefix + name] for name in names})
