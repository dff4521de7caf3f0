"""RUN/labels.jsonl: every label that a run was given, and how its item was sampled.

Each line is one event. Lines are only ever added, so a correction leaves the earlier label there.
labels.json shows where that leaves the run's target. Earlier releases kept only that file, with
their sample in audit.json.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from pydantic import Field, ValidationError

from acclimate.console import warn
from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, check_version, read_json, write_bytes, write_json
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
    ids: list[str] | None = None
    """All that the sheet now lists, or the items that the models trained on."""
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
    """The whole record's, to which its methods add."""
    given: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, Sampling] = field(default_factory=dict)
    """Of each labelled item."""
    sheets: dict[str, list[str]] = field(default_factory=dict)
    picked: set[str] = field(default_factory=set)
    """The items that an earlier release put on its teach.csv, which were no random sample."""
    trained: set[str] = field(default_factory=set)
    """These can measure nothing."""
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
            self.sheets[event.sheet] = ids
        elif event.event == "labelled" and event.labels:
            self.given |= event.labels
            self.sampling |= dict.fromkeys(event.labels, event.sampling or "chosen")
        elif event.event == "trained":
            self.trained.update(ids)
            self.in_source = {*self.in_source, *ids} if event.in_source else self.in_source - {*ids}
        elif event.event == "updated":
            self.sheets, self.picked = {}, set()

    def _add(self, **fields: object) -> None:
        event = Event.model_validate({"data": self.data, "batch": self.batch} | fields)
        self.events.append(event)
        self._follow(event)

    @property
    def drawn(self) -> set[str]:
        return {item for ids in self.sheets.values() for item in ids}

    @property
    def fresh(self) -> set[str]:
        return set(self.given) - self.trained

    def classes(self, known: Iterable[str]) -> list[str]:
        return list(dict.fromkeys([*known, *self.given.values()]))

    def draw(self, sheet: str, ids: list[str], weights: list[float] | None = None) -> None:
        if ids != self.sheets.get(sheet, []):
            self._add(event="drawn", sheet=sheet, ids=ids, weights=weights, sampling="random")

    def pick(self, sheet: str, ids: list[str]) -> None:
        if ids:
            self._add(event="drawn", sheet=sheet, ids=ids, sampling="chosen")

    def label(self, labels: Mapping[str, str], sheet: str, others: Sampling = "chosen") -> None:
        """`others` is how the items that were not drawn were sampled."""
        drawn, by_sampling = self.drawn, dict[Sampling, dict[str, str]]()
        for item, label in labels.items():
            if self.given.get(item) != label:
                sampling = "random" if item in drawn else self.sampling.get(item, others)
                by_sampling.setdefault(sampling, {})[item] = label
        for sampling, news in by_sampling.items():
            self._add(event="labelled", sheet=sheet, labels=news, sampling=sampling)

    def train(self, ids: Iterable[str], in_source: bool = False) -> None:
        if listed := sorted(ids):
            self._add(event="trained", ids=listed, in_source=in_source)

    def begin_anew(self) -> None:
        self._add(event="updated")


class LabelRecord:
    """Read and save it while the run is locked."""

    def __init__(self, run: Run) -> None:
        self.run, path = run, run / FILE
        try:
            self._saved = path.read_bytes() if path.exists() else b""
            lines = [json.loads(line) for line in self._saved.splitlines() if line.strip()]
            for line in lines:
                check_version(line["format_version"], path)
            self.events = list(map(Event.model_validate, lines))
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise AcclimateError(f"{path} is damaged. Restore it from a copy.") from error
        self._saved_count = len(self.events)
        if not path.exists():
            self._read_earlier_files()

    @cached_property
    def target(self) -> Labels:
        return self.of(self.run.record()["data"].get("target", ""))

    def of(self, data: str, batch: str | None = None) -> Labels:
        return Labels(data, batch, self.events)

    def _read_earlier_files(self) -> None:
        if (path := self.run / "audit.json").exists():
            ids, saved = read_predictions(self.run / "predictions.csv")["id"], read_json(path)
            self.target.draw("audit", ids[saved["positions"]].tolist())
            self.target.pick("teach", ids[saved.get("teaching", [])].tolist())
        if (path := self.run / "labels.json").exists():
            saved = read_json(path)
            self.target.label(saved["labels"], path.name)
            self.target.train(saved["taught"])
            self.target.train(saved.get("absorbed", ()), in_source=True)

    def save(self, run: Run | None = None) -> None:
        """Into another `run`, if that goes on from this one."""
        run, news = run or self.run, self.events[self._saved_count :]
        if not (news or (self._saved and run != self.run)):
            return
        content = self._saved + "".join(f"{json.dumps(one.as_dict())}\n" for one in news).encode()
        # The file is replaced whole, so that a kill cannot leave half a line.
        write_bytes(run / FILE, content)
        self._saved, self._saved_count = content, len(self.events)
        own = self.of(run.record()["data"].get("target", ""))
        shown = {"labels": own.given, "taught": sorted(own.trained)}
        try:
            write_json(run / "labels.json", shown | {"absorbed": sorted(own.in_source)})
        except AcclimateError as error:
            warn(f"{error} All labels are stored in {FILE}, which is what counts.")
