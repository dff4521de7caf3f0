"""The inputs of one run, read and checked against each other."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from acclimate.data import inputs
from acclimate.data.domains import (
    FROM_TARGET,
    Blocks,
    Domains,
    build_domains,
    stratified_sample,
)
from acclimate.data.items import Items, Prepared, value_keys
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.data.splitters import Grouping
from acclimate.data.tables import listing
from acclimate.data.user_predictions import OwnPredictions
from acclimate.errors import AcclimateError

if TYPE_CHECKING:
    from acclimate.models.tasks.base import Task
    from acclimate.store.feed import Feed

T = TypeVar("T")


@dataclass(frozen=True)
class Profile:
    source_count: int
    target_count: int
    classes: int


@dataclass(frozen=True)
class Loaded:
    domains: Domains
    target: Prepared | None
    skipped: dict[str, dict[str, str]]
    own: OwnPredictions | None = None
    """In the order of `target`."""
    notices: tuple[str, ...] = ()
    feed: "Feed | None" = None


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Items, ...]
    target: Items | None
    labelled_target: Items | None = None
    reading: Reading = DEFAULT_READING
    own: OwnPredictions | None = None
    grouping: Grouping | None = None
    task: "Task" = field(kw_only=True)
    notices: tuple[str, ...] = field(default=(), kw_only=True)
    """Doubts about how the labels were read, which the run's summary repeats."""

    @property
    def kind(self) -> str:
        return self.sources[0].kind

    @property
    def by_role(self) -> dict[str, Items]:
        roles = {
            f"source {n + 1}" if n else "source": items for n, items in enumerate(self.sources)
        }
        optional = {"target": self.target, "labelled target": self.labelled_target}
        return roles | {role: items for role, items in optional.items() if items}

    @property
    def _by_origin(self) -> dict[int, Items]:
        extra = {FROM_TARGET: self.labelled_target} if self.labelled_target else {}
        return dict(enumerate(self.sources)) | extra

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @cached_property
    def labels(self) -> np.ndarray:
        """Of the sources, as the task encodes them."""
        return np.concatenate([self.task.encode(items) for items in self.sources])

    @cached_property
    def profile(self) -> Profile:
        return Profile(sum(map(len, self.sources)), len(self.target or ()), len(self.classes))

    @cached_property
    def _measurements(self) -> dict[object, Any]:
        return {}

    def once(self, measure: Callable[["Dataset"], T]) -> T:
        """`measure(self)`, remembered: planning and loading need the same facts about the data."""
        if measure not in self._measurements:
            self._measurements[measure] = measure(self)
        return self._measurements[measure]

    def fingerprints(self, saved: Mapping[str, str] | None = None) -> dict[str, str]:
        roles = self.by_role.items()
        contents = {role: items.fingerprint((saved or {}).get(role)) for role, items in roles}
        if self.own:
            contents["file of baseline predictions"] = self.own.fingerprint()
        if self.grouping and self.grouping.is_stated:
            groups = ["\0".join(items.groups) for _, items in roles if items.groups is not None]
            contents["grouping"] = value_keys(groups).tobytes().hex()
        return contents | {f"naming in the {role}": items.naming() for role, items in roles}

    def target_location(self) -> str | None:
        """Where the audit page finds the target's items again."""
        name = self.target.name if self.target else ""
        return os.path.abspath(name) if os.path.exists(name) else None

    def stated_priors(self, shares: Mapping[str, float] | None) -> np.ndarray | None:
        """Classes left out split what the stated ones leave of 1."""
        if shares is None:
            return None
        stated = {inputs.class_name(name): share for name, share in shares.items()}
        if unknown := set(stated) - set(self.classes):
            raise AcclimateError(
                f"target_shares names {listing(sorted(unknown))}, but the classes are "
                f"{listing(self.classes, 10)}."
            )
        total, others = sum(stated.values()), len(self.classes) - len(stated)
        rest = (1 - total) / others if others else 0
        values = np.array([stated.get(name, rest) for name in self.classes], np.float64)
        if values.min() < -1e-6 or values.sum() <= 0:
            raise AcclimateError(
                "target_shares must not be negative, and must add up to at most 1 unless every "
                "class is given."
            )
        return np.asarray(values.clip(0) / values.sum())

    def load(
        self,
        prepare: Callable[[Items], Prepared],
        validation: float,
        seed: int,
        source_limit: int | None = None,
        target_shares: Mapping[str, float] | None = None,
        blocks: Blocks | None = None,
    ) -> Loaded:
        shares = self.stated_priors(target_shares)
        labelled = self._by_origin
        if source_limit and source_limit < self.profile.source_count:
            for origin, items in enumerate(self.sources):
                numbers, share = (
                    self.task.encode(items),
                    source_limit / self.profile.source_count,
                )
                labelled[origin] = items.select(
                    np.flatnonzero(stratified_sample(numbers, share, seed, least=10))
                )
        sources = {origin: prepare(items) for origin, items in labelled.items()}
        target = prepare(self.target) if self.target else None
        skipped = {labelled[origin].name: part.skipped for origin, part in sources.items()}
        if self.target and target:
            skipped[self.target.name] = target.skipped
        domains = build_domains(
            self.classes,
            self.task.encode,
            sources,
            target,
            validation,
            seed,
            shares,
            self.grouping,
            blocks,
        )
        skipped = {name: files for name, files in skipped.items() if files}
        own = self.own.of(target.items) if self.own and target else None
        return Loaded(domains, target, skipped, own, self.notices)
