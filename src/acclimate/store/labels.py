"""RUN/labels.jsonl: every label that a run was given, and how its item was sampled.

It is the one store of labels, for the run's target and for monitored batches alike. Each line is
one event. Lines are only ever added, so a correction leaves the earlier label there. labels.json
shows the current labels of the run's target. It is written for users, and never read.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from pydantic import AwareDatetime, Field

from acclimate.console import counted, say, warn
from acclimate.data.label_files import CANNOT_TELL
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, check_version, write_bytes, write_json
from acclimate.store import migrate
from acclimate.store.run import Run, reporting_damage
from acclimate.store.summary import Section

FILE = "labels.jsonl"
Sampling = Literal["random", "typical", "batch", "chosen"]
"""The item was drawn at random, was picked by acclimate for training, came labelled in its batch,
or was picked in some other way."""


class Event(Section):
    format_version: int = FORMAT_VERSION
    event: Literal["drawn", "extended", "labelled", "trained", "updated"]
    """After "updated" the models have changed, so a new sample of the target must be drawn."""
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    data: str
    """The fingerprint of the input that the ids point into."""
    batch: str | None = None
    """Its name in the monitoring history, unless it is a run's target."""
    sheet: str | None = None
    """The name of the label file."""
    ids: list[str] | None = None
    """By event: the whole sample ("drawn"), its new items ("extended"), or those trained on."""
    weights: list[float | None] | None = None
    """Each drawn item's chance, as a multiple of an even one. A typical item has none."""
    labels: dict[str, str] | None = None
    """An empty one withdraws the item's label."""
    times: dict[str, AwareDatetime] | None = None
    """When labels were given, where their file says so."""
    sampling: Sampling | None = None
    in_source: bool | None = None
    """Whether the items that were trained on became part of the run's source."""


@dataclass
class Labels:
    """The current state of one input's labels, which is a run's target or a monitored batch."""

    data: str
    batch: str | None
    events: list[Event]
    """The events of all inputs. The methods here add to this list."""
    answers: dict[str, str] = field(default_factory=dict)
    """Each item's latest answer by its id: a label, or that the labeller cannot tell."""
    given: dict[str, str] = field(default_factory=dict)
    """Those of the answers that are labels."""
    times: dict[str, datetime] = field(default_factory=dict)
    """When each item's answer last changed."""
    replaced: set[tuple[str, str]] = field(default_factory=set)
    """The id and the answer of all that have been corrected or withdrawn."""
    sampling: dict[str, Sampling] = field(default_factory=dict)
    """How each labelled item was sampled."""
    samples: dict[str, list[str]] = field(default_factory=dict)
    """The sample of each label file."""
    typical: set[str] = field(default_factory=set)
    """The items of the samples that were picked for training, and not drawn at random."""
    picked: set[str] = field(default_factory=set)
    """The items that were handed out to be labelled, but not at random."""
    trained: set[str] = field(default_factory=set)
    """The items that the models were trained on, which therefore cannot be used to test them."""
    in_source: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for event in self.events:
            if (event.data, event.batch) == (self.data, self.batch):
                self._follow(event)

    def _follow(self, event: Event) -> None:
        ids = event.ids or []
        if event.event == "drawn" and event.sampling == "chosen":
            self.picked.update(ids)
        elif event.event in ("drawn", "extended") and event.sheet:
            earlier = self.samples.get(event.sheet, []) if event.event == "extended" else []
            self.samples[event.sheet] = earlier + ids
            chances = zip(ids, event.weights or (), strict=False)
            self.typical.update(item for item, chance in chances if chance is None)
        elif event.event == "labelled" and event.labels:
            for item, answer in event.labels.items():
                self._answer(item, answer)
                self.times[item] = (event.times or {}).get(item, event.time)
                self.sampling[item] = event.sampling or "chosen"
        elif event.event == "trained":
            self.trained.update(ids)
            self.in_source = {*self.in_source, *ids} if event.in_source else self.in_source - {*ids}
        elif event.event == "updated":
            self.samples, self.picked, self.typical = {}, set(), set()

    def _answer(self, item: str, answer: str) -> None:
        if item in self.answers:
            self.replaced.add((item, self.answers.pop(item)))
            self.given.pop(item, None)
        if answer:
            self.answers[item] = answer
        if answer not in ("", CANNOT_TELL):
            self.given[item] = answer

    def _add(self, **fields: object) -> None:
        event = Event.model_validate({"data": self.data, "batch": self.batch} | fields)
        self.events.append(event)
        self._follow(event)

    @property
    def drawn(self) -> set[str]:
        return {item for ids in self.samples.values() for item in ids}

    @property
    def fresh(self) -> set[str]:
        """The labelled items that the models have not been trained on."""
        return set(self.given) - self.trained

    def classes(self, known: Iterable[str]) -> list[str]:
        """Return the `known` classes, and then those that only the labels have."""
        return list(dict.fromkeys([*known, *self.given.values()]))

    def draw(self, name: str, ids: list[str], weights: list[float] | None = None) -> None:
        """Make `ids` the sample of that name. A typical item has an infinite weight."""
        if ids != self.samples.get(name, []):
            self._add_sample("drawn", name, ids, weights)

    def extend(self, name: str, item: str, weight: float) -> None:
        """Add one item to the sample of that name, unless a sample has it."""
        if item not in self.drawn:
            self._add_sample("extended", name, [item], [weight])

    def _add_sample(
        self, event: str, name: str, ids: list[str], weights: list[float] | None
    ) -> None:
        chances = [None if math.isinf(one) else round(one, 4) for one in weights or ()]
        self._add(event=event, sheet=name, ids=ids, weights=chances or None, sampling="random")

    def drawn_elsewhere(self) -> list[list[str]]:
        """Return every sample that was drawn from some other input, in the order of drawing."""
        others = (one for one in self.events if one.data != self.data)
        return [one.ids for one in others if one.event == "drawn" and one.ids]

    def is_outdated(self, item: str, answer: str, time: datetime | None) -> bool:
        """Return whether the item's answer has been corrected since this one was given.

        If its `time` is unknown, an answer is outdated only if it was stored and then replaced.
        """
        if self.answers.get(item) == answer or item not in self.times:
            return False
        if time and time != self.times[item]:
            return time < self.times[item]
        return (item, answer) in self.replaced

    def label(
        self,
        labels: Mapping[str, str],
        file: str,
        others: Sampling = "chosen",
        times: Mapping[str, datetime] | None = None,
    ) -> None:
        """Add the answers that are new. `others` is how any items not drawn were sampled."""
        drawn, by_sampling = self.drawn, dict[Sampling, dict[str, str]]()
        for item, label in labels.items():
            if self.answers.get(item, "") != label:
                sampling = "random" if item in drawn else self.sampling.get(item, others)
                sampling = "typical" if item in self.typical else sampling
                by_sampling.setdefault(sampling, {})[item] = label
        for sampling, added in by_sampling.items():
            when = times and {item: times[item] for item in added if item in times}
            self._add(
                event="labelled", sheet=file, labels=added, times=when or None, sampling=sampling
            )

    def train(self, ids: Iterable[str], in_source: bool = False) -> None:
        if listed := sorted(ids):
            self._add(event="trained", ids=listed, in_source=in_source)

    def begin_anew(self) -> None:
        """Record that the models have changed, which ends the current samples."""
        self._add(event="updated")


def _target_of(run: Run) -> str:
    return str(run.record()["data"].get("target", ""))


class LabelRecord:
    """All of a run's events. Read and save it while the run is locked."""

    def __init__(self, run: Run) -> None:
        self.run, path = run, run / FILE
        with reporting_damage(path):
            self._saved = path.read_bytes() if path.exists() else b""
            lines = [json.loads(line) for line in self._saved.splitlines() if line.strip()]
            for line in lines:
                check_version(line["format_version"], path)
            self.events = list(map(Event.model_validate, lines))
        self._saved_count = len(self.events)
        if not path.exists():
            earlier = migrate.label_events(run.folder, _target_of(run))
            self.events += map(Event.model_validate, earlier)

    @property
    def has_changed(self) -> bool:
        """Whether events were added since it was read or saved."""
        return len(self.events) > self._saved_count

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
        if count := len(batch.given):
            say(f"Using the {counted(count, 'label')} of the monitored batch {names[-1]!r}.")
        for how in dict.fromkeys(batch.sampling.values()):
            alike = {item: batch.given[item] for item in batch.given if batch.sampling[item] == how}
            labels.label(alike, names[-1], how)
        return labels, {item: 1.0 for item in batch.given if batch.sampling[item] != "chosen"}

    def save(self, run: Run | None = None) -> None:
        """Save the record, into another `run` if that one continues this one."""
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
            warn(f"{error} No label is lost: all labels are stored in {FILE}.")
