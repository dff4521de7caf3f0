"""RUN/labels.jsonl: every label that a run was given, and how its item was sampled.

It is the one store of labels, for the run's target and for monitored batches alike. Each line is
one event. Lines are only ever added, so a correction leaves the earlier label there. labels.json
shows where that leaves the run's target, and is only written.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from pydantic import Field

from acclimate.console import counted, say, warn
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, check_version, write_bytes, write_json
from acclimate.store import migrate
from acclimate.store.run import Run
from acclimate.store.summary import Section

FILE = "labels.jsonl"
Sampling = Literal["random", "batch", "chosen"]
"""The item was drawn by acclimate, came labelled in its batch, or was picked in some other way."""


class Event(Section):
    format_version: int = FORMAT_VERSION
    event: Literal["drawn", "labelled", "trained", "updated"]
    """After "updated" the models are others, so the target's sample must be drawn anew."""
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    data: str
    """The fingerprint of the input that the ids point into."""
    batch: str | None = None
    """Its name in the monitoring history, unless it is a run's target."""
    sheet: str | None = None
    """The name of the label file."""
    ids: list[str] | None = None
    """All that the label file now lists, or the items that the models trained on."""
    weights: list[float] | None = None
    """Each drawn item's chance, as a multiple of an even one. None where all are alike."""
    labels: dict[str, str] | None = None
    sampling: Sampling | None = None
    in_source: bool | None = None
    """Whether the items that were trained on became part of the run's source."""


@dataclass
class Labels:
    """Where the events leave one input: a run's target, or a monitored batch."""

    data: str
    batch: str | None
    events: list[Event]
    """Those of the whole record, which the methods here add to."""
    given: dict[str, str] = field(default_factory=dict)
    """Each labelled item's latest label, by id."""
    sampling: dict[str, Sampling] = field(default_factory=dict)
    """Of each labelled item."""
    samples: dict[str, list[str]] = field(default_factory=dict)
    """The random sample of each label file."""
    picked: set[str] = field(default_factory=set)
    """The items that were handed out to be labelled, but not at random."""
    trained: set[str] = field(default_factory=set)
    """The items that the models have learnt from, which can therefore measure nothing."""
    in_source: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for event in self.events:
            if (event.data, event.batch) == (self.data, self.batch):
                self._follow(event)

    def _follow(self, event: Event) -> None:
        ids = event.ids or []
        if event.event == "drawn" and event.sampling == "chosen":
            self.picked.update(ids)
        elif event.event == "drawn" and event.sheet:
            self.samples[event.sheet] = ids
        elif event.event == "labelled" and event.labels:
            self.given |= event.labels
            self.sampling |= dict.fromkeys(event.labels, event.sampling or "chosen")
        elif event.event == "trained":
            self.trained.update(ids)
            self.in_source = {*self.in_source, *ids} if event.in_source else self.in_source - {*ids}
        elif event.event == "updated":
            self.samples, self.picked = {}, set()

    def _add(self, **fields: object) -> None:
        event = Event.model_validate({"data": self.data, "batch": self.batch} | fields)
        self.events.append(event)
        self._follow(event)

    @property
    def drawn(self) -> set[str]:
        return {item for ids in self.samples.values() for item in ids}

    @property
    def fresh(self) -> set[str]:
        """The labelled items that the models have not learnt from."""
        return set(self.given) - self.trained

    def classes(self, known: Iterable[str]) -> list[str]:
        """Return the `known` classes, and then those that only the labels have."""
        return list(dict.fromkeys([*known, *self.given.values()]))

    def draw(self, name: str, ids: list[str], weights: list[float] | None = None) -> None:
        if ids != self.samples.get(name, []):
            self._add(event="drawn", sheet=name, ids=ids, weights=weights, sampling="random")

    def drawn_elsewhere(self) -> list[list[str]]:
        """Return every sample that was drawn from some other input, in the order of drawing."""
        others = (one for one in self.events if one.data != self.data)
        return [one.ids for one in others if one.event == "drawn" and one.ids]

    def label(self, labels: Mapping[str, str], file: str, others: Sampling = "chosen") -> None:
        """Add the labels that are new. `others` is how any items not drawn were sampled."""
        drawn, by_sampling = self.drawn, dict[Sampling, dict[str, str]]()
        for item, label in labels.items():
            if self.given.get(item) != label:
                sampling = "random" if item in drawn else self.sampling.get(item, others)
                by_sampling.setdefault(sampling, {})[item] = label
        for sampling, added in by_sampling.items():
            self._add(event="labelled", sheet=file, labels=added, sampling=sampling)

    def train(self, ids: Iterable[str], in_source: bool = False) -> None:
        if listed := sorted(ids):
            self._add(event="trained", ids=listed, in_source=in_source)

    def begin_anew(self) -> None:
        self._add(event="updated")


def _target_of(run: Run) -> str:
    return str(run.record()["data"].get("target", ""))


class LabelRecord:
    """All of a run's events. Read and save it while the run is locked."""

    def __init__(self, run: Run) -> None:
        self.run, path = run, run / FILE
        try:
            self._saved = path.read_bytes() if path.exists() else b""
            lines = [json.loads(line) for line in self._saved.splitlines() if line.strip()]
            for line in lines:
                check_version(line["format_version"], path)
            self.events = list(map(Event.model_validate, lines))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise AcclimateError(f"{path} is damaged. Restore it from a copy.") from error
        self._saved_count = len(self.events)
        if not path.exists():
            earlier = migrate.label_events(run.folder, _target_of(run))
            self.events += map(Event.model_validate, earlier)

    @cached_property
    def target(self) -> Labels:
        return self.of(_target_of(self.run))

    def of(self, data: str, batch: str | None = None) -> Labels:
        return Labels(data, batch, self.events)

    def as_new_target(self, data: str) -> tuple[Labels, dict[str, float]]:
        """Start the labels of a new target with those that it was last given as a monitored batch.

        The second value has a weight for each of them that can measure, as `sampling_weights` has.
        """
        labels = self.of(data)
        labels.begin_anew()
        names = [one.batch for one in self.events if one.data == data and one.batch and one.labels]
        if not names:
            return labels, {}
        batch = self.of(data, names[-1])
        say(f"Using the {counted(len(batch.given), 'label')} of the monitored batch {names[-1]!r}.")
        for how in dict.fromkeys(batch.sampling.values()):
            alike = {item: batch.given[item] for item in batch.given if batch.sampling[item] == how}
            labels.label(alike, names[-1], how)
        return labels, {item: 1.0 for item, how in batch.sampling.items() if how != "chosen"}

    def save(self, run: Run | None = None) -> None:
        """Save the record, into another `run` if that goes on from this one."""
        run, added = run or self.run, self.events[self._saved_count :]
        if not (added or (self._saved and run != self.run)):
            return
        content = self._saved + "".join(f"{json.dumps(one.as_dict())}\n" for one in added).encode()
        # The file is replaced whole, so that a kill cannot leave half a line.
        write_bytes(run / FILE, content)
        self._saved, self._saved_count = content, len(self.events)
        target = self.of(_target_of(run))
        shown = {"labels": target.given, "taught": sorted(target.trained)}
        try:
            write_json(run / "labels.json", shown | {"absorbed": sorted(target.in_source)})
        except AcclimateError as error:
            warn(f"{error} All labels are stored in {FILE}, which is what counts.")
