"""The inputs of one run, read and checked against each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from acclimate.data import inputs
from acclimate.data.domains import (
    FROM_TARGET,
    Domains,
    build_domains,
    find_classes,
    stratified_sample,
)
from acclimate.data.items import Items
from acclimate.data.prepare import InputFormat, Prepared, prepare, require_kind
from acclimate.data.profile import Profile, profile
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables.columns import TableFormat, learn_format, match_columns


@dataclass(frozen=True)
class Loaded:
    domains: Domains
    target: Prepared | None
    skipped: dict[str, dict[str, str]]


@dataclass(frozen=True)
class Task:
    sources: tuple[Items, ...]
    target: Items | None
    labelled_target: Items | None = None

    @classmethod
    def read(
        cls,
        sources: inputs.Input | list[inputs.Input],
        target: inputs.Input | None,
        labelled_target: inputs.Input | None = None,
        label_column: str = "label",
    ) -> "Task":
        def read(given: inputs.Input, labelled: bool = True) -> Items:
            return inputs.read(given, labelled=labelled, label_column=label_column)

        task = cls(
            tuple(map(read, sources if isinstance(sources, list) else [sources])),
            None if target is None else read(target, labelled=False),
            None if labelled_target is None else read(labelled_target),
        )
        if not task.sources:
            raise AcclimateError("Give at least one labelled source.")
        for items in task.by_role.values():
            require_kind(items, task.is_table)
        return task

    @property
    def is_table(self) -> bool:
        return self.sources[0].is_table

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

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return find_classes(list(self._by_origin.values()))

    @cached_property
    def profile(self) -> Profile:
        return profile(self.sources, self.target, len(self.classes))

    @cached_property
    def table_format(self) -> TableFormat:
        first = self.sources[0]
        assert isinstance(first.content, pd.DataFrame)
        frames, wanted = [first.content], list(first.content.columns)
        for other in self.sources[1:]:
            assert isinstance(other.content, pd.DataFrame)
            names = match_columns(other.content, wanted, other.name)
            frames.append(other.content[list(names.values())].set_axis(wanted, axis=1))
        return learn_format(pd.concat(frames) if len(frames) > 1 else frames[0], first.name)

    def fingerprints(self) -> dict[str, str]:
        return {role: items.fingerprint() for role, items in self.by_role.items()}

    def target_location(self) -> str | None:
        """Where the audit page finds the target's pictures again."""
        name = self.target.name if self.target else ""
        return os.path.abspath(name) if os.path.exists(name) else None

    def stated_shares(self, shares: Mapping[str, float] | None) -> np.ndarray | None:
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
        layout: InputFormat,
        validation: float,
        seed: int,
        source_limit: int | None = None,
        target_shares: Mapping[str, float] | None = None,
    ) -> Loaded:
        shares = self.stated_shares(target_shares)
        labelled = self._by_origin
        if source_limit and source_limit < self.profile.source_count:
            for origin, items in enumerate(self.sources):
                numbers, share = (
                    pd.factorize(items.known_labels)[0],
                    source_limit / self.profile.source_count,
                )
                labelled[origin] = items.select(
                    np.flatnonzero(stratified_sample(numbers, share, seed, least=10))
                )
        sources = {origin: prepare(items, layout) for origin, items in labelled.items()}
        target = prepare(self.target, layout) if self.target else None
        skipped = {labelled[origin].name: part.skipped for origin, part in sources.items()}
        if self.target and target:
            skipped[self.target.name] = target.skipped
        domains = build_domains(self.classes, sources, target, validation, seed, shares)
        return Loaded(domains, target, {name: files for name, files in skipped.items() if files})
