"""What the served labelling page asks about a run's target, and what the answers show so far.

Nothing here holds labels of its own. Each answer goes into the run's record under its lock, so
other commands and other tabs may work on the run at the same time.
"""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np
import pandas as pd

from acclimate.console import amount, counted
from acclimate.data.items import Items
from acclimate.data.label_files import LabelFile
from acclimate.data.table_files import with_whole_characters
from acclimate.errors import AcclimateError
from acclimate.labels.audit import record_audit
from acclimate.labels.label_files import LabelFiles, labelling_cards
from acclimate.labels.measurement import measure, with_audit
from acclimate.labels.sampling import audit_plan
from acclimate.labels.scoring import Scorer
from acclimate.report import headline, html
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Range, Summary
from acclimate.store.target import read_target, with_ids

PAGE = "the labelling page"
"""Recorded as the origin of a label, in place of a label file's name."""
AHEAD = 3
"""The unlabelled items that the page knows of, so that it can load them before they are due."""


@dataclass(frozen=True)
class ItemQueue:
    """One input's items, in the order in which they are to be labelled."""

    files: LabelFiles
    sample: str
    """The name of the sample that they join."""
    ids: pd.Index
    weights: np.ndarray
    items: Items
    """In the order of `ids`."""

    def labels_in(self, record: LabelRecord) -> Labels:
        return record.of(self.files.labels.data, self.files.labels.batch)

    def listed(self, labels: Labels) -> tuple[dict[int, str], list[int]]:
        """Return the answers of the sample by their places in the queue, and the next places."""
        answered = [item for item in labels.drawn if item in labels.answers]
        places = zip(self.ids.get_indexer(answered).tolist(), answered, strict=True)
        answers = {place: labels.answers[item] for place, item in sorted(places) if place >= 0}
        # A batch's other labels count as they are. The target's must first join its sample.
        done = labels.answers.keys() if labels.batch else set(answered)
        waiting = (place for place, item in enumerate(self.ids) if item not in done)
        return answers, list(islice(waiting, AHEAD))

    def card(self, place: int, note: str = "") -> str:
        (card,) = labelling_cards(self.items, [place])
        note = " ".join(filter(None, [note, card.get("note")]))
        return html.filled("card.html", card=card | {"note": note})

    def answer(self, place: int, typed: str, seen: str = "") -> bool:
        """Store an answer as a label file would spell it. An empty one withdraws the item's.

        Returns False and stores nothing if the item's answer is no longer the one that was `seen`.
        """
        run, item = self.files.run, self.ids[place]
        with run.locked(wait=True):
            record = LabelRecord(run)
            files = replace(self.files, labels=self.labels_in(record))
            answers, waiting = self.listed(files.labels)
            if place not in answers and place not in waiting:
                raise AcclimateError("That item is not next in line. Reload the page.")
            if answers.get(place, "") != seen:
                return False
            typed = unicodedata.normalize("NFC", with_whole_characters(typed).strip())
            rows = pd.DataFrame({"id": [item], "label": [typed]}, dtype=object)
            answer = files.answers_in(LabelFile(PAGE, rows, frozenset())).get(item, "")
            if is_correction := item in files.labels.answers:
                files.take_back()
            files.labels.extend(self.sample, item, float(self.weights[place]))
            files.labels.label({item: answer}, PAGE)
            if is_correction:
                files.refresh([item])
            record.save()
        return True


@dataclass(frozen=True)
class Gauge:
    """A measured figure. Its interval is drawn on a fixed scale, so the user sees it narrow."""

    title: str
    value: float
    interval: Range
    written: Callable[[float], str]
    scale: Range
    is_gain: bool = False
    """A gain is drawn with a line at zero."""

    @classmethod
    def of_score(cls, title: str, value: float, interval: Range, summary: Summary) -> Self:
        most = 1 if summary.classes else 4 * summary.source_error
        return cls(title, value, interval, headline.wording_of(summary).number, (0, most))

    def place(self, value: float) -> float:
        """Return where a value is drawn, in percent of the scale. It grows to fit the interval."""
        ends = *self.scale, *self.interval, self.value
        return float(np.interp(value, (min(ends), max(ends)), (0, 100)))


@dataclass(frozen=True)
class Findings:
    """What the page says of the labels so far."""

    headline: str
    tone: Literal["open", "good", "bad", "even"] = "open"
    """Any but "open" means that there are enough labels to decide."""
    gauges: list[Gauge] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def too_few(cls, more: int, notes: list[str]) -> Self:
        return cls(f"A first result needs {counted(more, 'more label')}", notes=notes)

    @classmethod
    def undecided(cls, more: int, gauges: list[Gauge], notes: list[str]) -> Self:
        return cls(f"About {counted(more, 'more label')} needed to decide", "open", gauges, notes)


class Question(Protocol):
    """What the user labels items to find out."""

    subject: str
    """Completes the page's heading, "Label ..."."""
    queues: list[ItemQueue]
    """The first is the subject's own."""
    asking: int
    """The queue that the next items come from."""
    new_target: Path | None
    """The data that an update moves to."""

    def findings(self) -> Findings:
        """Measure with the stored labels, without writing anything."""

    def record(self, with_report: bool = True) -> None:
        """Put what the stored labels show into the run's files. The report takes the longest."""


class DidAdaptingHelp:
    """The question about a run's own target."""

    subject, asking = "the target", 0
    new_target: Path | None = None

    def __init__(self, run: Run) -> None:
        self.run, self.scorer = run, Scorer.of_run(run, run.summary())
        with run.locked(wait=True):
            record = LabelRecord(run)
            self.plan = plan = audit_plan(run, record.target)
            files, ids = LabelFiles.of_target(run, record.target), plan.ids[plan.order]
            items = files.to_show(with_ids(read_target(run), ids))
            files.take_back()
            plan.save()
            record.save()
        self.queues = [ItemQueue(files, "audit", pd.Index(ids), plan.weights[plan.order], items)]

    def summary(self) -> Summary:
        """Return the run's summary as the stored labels would leave it."""
        answered = self.plan.answered(LabelRecord(self.run).target)
        return with_audit(self.plan.summary, measure(self.plan, self.scorer, *answered))

    def findings(self) -> Findings:
        summary = self.summary()
        if not (audit := summary.measured):
            more = summary.audit.more_labels if summary.audit else self.plan.labels_to_measure
            notes = ["Your labels measure the model, and show whether adapting helped."]
            notes += summary.audit.reasons if summary.audit else []
            return Findings.too_few(more or 0, notes)
        gauges, notes = self._gauges(summary, audit), audit.reasons[:-1]
        if not audit.settled:
            return Findings.undecided(audit.more_labels or 0, gauges, notes)
        if audit.labelled + audit.cannot_tell < len(self.plan.ids):
            notes.append("You can stop here. More labels would still improve an updated model.")
        if audit.verdict == "unsure":
            return Findings("Enough labels: neither model is clearly better", "even", gauges, notes)
        title = f"Enough labels: {headline.verdict_title(summary).lower()}"
        return Findings(title, "good" if audit.verdict == "helped" else "bad", gauges, notes)

    def _gauges(self, summary: Summary, audit: Audit) -> list[Gauge]:
        words = headline.wording_of(summary)
        title, value = words.noun.capitalize(), getattr(audit, words.score)
        gauges = [Gauge.of_score(title, value, audit.estimate.interval, summary)]
        if (metric := audit.metric) and metric.score is not None and metric.interval:
            title = self.scorer.title[0].upper() + self.scorer.title[1:]
            gauges.append(Gauge.of_score(title, metric.score, metric.interval, summary))
        if audit.gain is not None and audit.gain_interval:
            written, unit = (_in_points, ", in points") if summary.classes else (amount, "")
            title, reach = f"Gain over {summary.baseline_title} model{unit}", gauges[0].scale[1] / 2
            gain = audit.gain, audit.gain_interval
            gauges.append(Gauge(title, *gain, written, (-reach, reach), is_gain=True))
        return gauges

    def record(self, with_report: bool = True) -> None:
        with self.run.locked(wait=True):
            labels = LabelRecord(self.run).target
            if labels.drawn:
                record_audit(replace(self.plan, summary=self.run.summary()), labels, with_report)


def _in_points(share: float) -> str:
    return f"{100 * share:+.1f}"
