"""The inputs of one run (`Dataset`), and how they become what training sees (`Domains`)."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from acclimate.data import domains
from acclimate.data.domains import FROM_TARGET, Blocks, Domains, Labelled
from acclimate.data.items import Items, Prepared, value_keys
from acclimate.data.labels import class_name
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.data.splitters import BY_ROW, Grouping, as_strata, stratified_sample
from acclimate.data.tables import listing
from acclimate.data.user_predictions import UserPredictions
from acclimate.errors import AcclimateError

if TYPE_CHECKING:
    from acclimate.models.tasks.base import Task
    from acclimate.store.feed import Feed

MAX_VALIDATION = 5_000
T = TypeVar("T")


@dataclass(frozen=True)
class Profile:
    """The sizes that a plan depends on."""

    source_count: int
    target_count: int
    classes: int


@dataclass(frozen=True)
class Loaded:
    """A dataset as rows for one model."""

    domains: Domains
    target: Prepared | None
    """In the input's own order, unlike `domains.target`."""
    skipped: dict[str, dict[str, str]]
    """For each input that has unreadable items, the reason by id."""
    user_predictions: UserPredictions | None = None
    """In the order of `target`."""
    notices: tuple[str, ...] = ()
    feed: "Feed | None" = None


@dataclass(frozen=True)
class Dataset:
    """The inputs of one run, read and checked against each other."""

    sources: tuple[Items, ...]
    """Empty if the user gave a network instead of a source."""
    target: Items | None
    labelled_target: Items | None = None
    reading: Reading = DEFAULT_READING
    user_predictions: UserPredictions | None = None
    grouping: Grouping | None = None
    _: KW_ONLY
    task: "Task"
    notices: tuple[str, ...] = ()
    """Warnings about how the labels were read, which the run's summary repeats."""
    _measurements: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def first(self) -> Items:
        """The first source or, without one, the target."""
        return next(iter(self.by_role.values()))

    @property
    def kind(self) -> str:
        return self.first.kind

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def by_role(self) -> dict[str, Items]:
        """The inputs, under the names that a run records them by."""
        roles = {f"source {n + 1}" if n else "source": one for n, one in enumerate(self.sources)}
        optional = {"target": self.target, "labelled target": self.labelled_target}
        return roles | {role: items for role, items in optional.items() if items}

    @cached_property
    def labels(self) -> np.ndarray:
        """The labels of the sources, as the task encodes them."""
        return np.concatenate([*map(self.task.encode, self.sources)] or [np.arange(0)])

    @cached_property
    def profile(self) -> Profile:
        return Profile(sum(map(len, self.sources)), len(self.target or ()), len(self.classes))

    def _with_each(self, change: Callable[[Items], Items]) -> "Dataset":
        """Apply `change` to the sources and the target."""
        target = self.target and change(self.target)
        return replace(self, sources=tuple(map(change, self.sources)), target=target)

    def sampled(self, most: int) -> "Dataset":
        """Return the sources and the target with at most `most` items each, for planning."""
        return self._with_each(lambda one: one.select(np.argsort(one.keys, kind="stable")[:most]))

    def without_unread(self, columns_read: Callable[[list[str]], list[str]]) -> "Dataset":
        """Return the sources and the target with only the columns that a model reads."""
        return self._with_each(lambda items: items.without_unread(columns_read))

    def once(self, measure: Callable[["Dataset"], T]) -> T:
        """Return `measure(self)`, and remember it: planning and loading need the same facts."""
        if measure not in self._measurements:
            self._measurements[measure] = measure(self)
        return self._measurements[measure]

    def fingerprints(self, saved: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return the hashes by which a run recognises that it is given the same data again."""
        roles = self.by_role.items()
        contents = {role: items.fingerprint((saved or {}).get(role)) for role, items in roles}
        if self.user_predictions:
            contents["file of baseline predictions"] = self.user_predictions.fingerprint()
        if self.grouping and self.grouping.is_stated:
            groups = ["\0".join(items.groups) for _, items in roles if items.groups is not None]
            contents["grouping"] = value_keys(groups).tobytes().hex()
        return contents | {f"naming in the {role}": items.naming() for role, items in roles}

    def target_location(self) -> str | None:
        """Return the path at which later commands can find the target again, if it has one."""
        name = self.target.name if self.target else ""
        return os.path.abspath(name) if os.path.exists(name) else None

    def stated_priors(self, shares: Mapping[str, float] | None) -> np.ndarray | None:
        """Return a prior for each class. Classes without a stated share split the rest equally."""
        if shares is None:
            return None
        stated = {class_name(name): share for name, share in shares.items()}
        if unknown := set(stated) - set(self.classes):
            raise AcclimateError(
                f"target_shares names {listing(sorted(unknown))}, but the classes are "
                f"{listing(self.classes, 10)}."
            )
        rest = (1 - sum(stated.values())) / max(1, len(self.classes) - len(stated))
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
        """Turn the inputs into rows with `prepare`, and hold out about `validation` of the source.

        At most about `source_limit` items of the source are used. `blocks` is None unless this is a
        table.
        """
        priors, inputs = self.stated_priors(target_shares), dict(enumerate(self.sources))
        if source_limit and inputs and (share := source_limit / self.profile.source_count) < 1:
            for origin, items in inputs.items():
                chosen = stratified_sample(self.task.encode(items), share, seed, least=10)
                inputs[origin] = items.select(np.flatnonzero(chosen))
        if self.labelled_target:
            inputs[FROM_TARGET] = self.labelled_target
        parts = {origin: prepare(items) for origin, items in inputs.items()}
        target = prepare(self.target) if self.target else None
        pool = target.pool if target else parts[0].pool.select(np.arange(0))

        labelled = self._labelled(parts, pool.keys, blocks) if parts else Labelled.none_like(pool)
        is_natural = domains.repeat_by_nature(labelled.pool, labelled.labels, pool.keys, blocks)
        labelled = labelled if is_natural else domains.without_copies(labelled)
        together = np.arange(len(labelled)) if is_natural else labelled.pool.keys
        together = labelled.group_numbers if self.grouping else together
        splitter = self.grouping.splitter if self.grouping else BY_ROW
        share = min(validation, MAX_VALIDATION / max(1, len(labelled)))
        is_held = splitter.validation(as_strata(labelled.labels), together, share, seed)
        is_held &= labelled.sample_domain != FROM_TARGET

        split = Domains(
            self.classes,
            source=labelled.select(~is_held),
            validation=labelled.select(is_held),
            target=pool,
            target_shares=priors,
            grouping=self.grouping,
            target_groups=target.items.groups if target else None,
            repeats_by_nature=is_natural,
        ).with_target(domains.training_order(pool))
        skipped = {p.items.name: p.skipped for p in (*parts.values(), target) if p and p.skipped}
        given = self.user_predictions
        predictions = given.of(target.items) if given and target else None
        return Loaded(split, target, skipped, predictions, self.notices)

    def _labelled(
        self, parts: Mapping[int, Prepared], target_keys: np.ndarray, blocks: Blocks | None
    ) -> Labelled:
        """Join the labelled inputs, which are keyed by origin. Weights get a mean of 1."""
        stated = [part.items.weights for part in parts.values() if part.items.weights is not None]
        unit = np.concatenate(stated).mean() if stated and np.ptp(np.concatenate(stated)) else None
        each = []
        for origin, part in parts.items():
            items, grouping = part.items, self.grouping if origin != FROM_TARGET else None
            groups = grouping.numbers(items) if grouping else None
            weights = items.weights / unit if unit and items.weights is not None else None
            origins = np.full(len(items), origin)
            each.append(Labelled(part.pool, self.task.encode(items), origins, groups, weights))
        joined = Labelled.join(each)
        is_present = np.isin(np.arange(len(self.classes)), joined.labels)
        if empty := sorted(np.array(self.classes, object)[~is_present]):
            raise AcclimateError(f"No item of the class {listing(empty)} could be read.")
        if not unit:
            return joined
        return domains.with_counts_as_rows(joined, joined.weights * unit, target_keys, blocks)
