"""What the served labelling page asks about a monitored batch: is there harm?

Harm is a drop from the run's own accuracy. If that accuracy is less certain than the batch's, the
page asks for labels of the run's target instead, until it is certain enough.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.console import in_background
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.labels.live import DidAdaptingHelp, Findings, Gauge, ItemQueue
from acclimate.labels.scoring import FEWEST_LABELS
from acclimate.monitoring.drift import Examined
from acclimate.monitoring.harm import Judge
from acclimate.monitoring.monitor import MOST_ITEMS, TOLERANCE, Batch, judged, record_batch
from acclimate.report.headline import wording_of
from acclimate.store.history import Entry, History
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run
from acclimate.store.summary import Summary


def _entry_named(history: History, name: str) -> Entry:
    """Return the latest batch of that name, or say why it cannot be labelled."""
    entries = history.by_name
    if name not in entries:
        known = f"Its batches are {listing(list(entries)[::-1])}."
        known = known if entries else "Check one first with acclimate monitor."
        raise AcclimateError(f"{history.run.folder} has no batch named {name!r}. {known}")
    if not entries[name]["path"]:
        raise AcclimateError(
            f"The batch {name!r} was given in memory, so its items cannot be read again. Save it "
            "as a file and run acclimate monitor on that, or fill in the batch's label file."
        )
    return entries[name]


class IsThereHarm:
    """The question about a monitored batch."""

    def __init__(self, run: Run, name: str) -> None:
        history = History(run)
        entry = _entry_named(history, name)
        self.run, self.name, self.tolerance = run, name, entry.get("tolerance", TOLERANCE)
        self.subject, self.asking = f"the batch {name}", 0
        self.new_target: Path | None = Path(entry["path"])
        self.batch = batch = Batch.read(run, Path(entry["path"]))
        if batch.data != entry["data"]:
            raise AcclimateError(f"{batch.path} has changed. Run acclimate monitor on it again.")
        with run.locked(wait=True):
            record = LabelRecord(run)
            files = batch.label_files(history, record.of(batch.data, name))
            files.take_back()
            record.save()
        ids = pd.Index(batch.ids[:MOST_ITEMS])
        items = files.to_show(batch.items.select(batch.order[:MOST_ITEMS]))
        self.queues = [ItemQueue(files, "batch", ids, np.ones(len(ids)), items)]
        self.target: DidAdaptingHelp | None = None
        # Embedding the batch takes a while, and labelling need not wait for it.
        self._examined = in_background(batch.examine)

    def findings(self) -> Findings:
        summary = self.target.summary() if self.target else self.run.summary()
        batch, found = self.batch, self._examined_for(summary)
        history, record = History(self.run), LabelRecord(self.run)
        judge = Judge(history, history.place(self.name, batch.data), found, self.tolerance)
        labels, trained = record.of(batch.data, self.name), record.of(batch.data).trained
        entry = judged(judge, batch, labels, trained)[0]
        notes, words, gauges = entry["reasons"], wording_of(summary), []
        self._ask_for_the_target(bool(entry["more_run_labels"]), notes)
        lacking = min(FEWEST_LABELS, len(batch.ids)) - entry["labelled"]
        if entry["harm"] == "unknown" and lacking > 0:
            self.asking = 0
            return Findings.too_few(lacking, found.changes)
        value, name = entry[f"estimated_{words.score}"], words.noun.capitalize()
        if value is not None and entry["labelled"] >= FEWEST_LABELS:
            title = f"{name} on this batch"
            gauges.append(Gauge.of_score(title, value, entry["estimated_interval"], summary))
        if summary.measured:
            own = getattr(summary, f"estimated_{words.score}"), summary.estimated_interval
            gauges.append(Gauge.of_score(f"{name} on the run's own target", *own, summary))
        if entry["harm"] == "confirmed":
            return Findings("Enough labels: harm is confirmed", "bad", gauges, notes)
        if entry["harm"] == "ruled_out":
            return Findings("Enough labels: harm is ruled out", "good", gauges, notes)
        more = entry["more_labels"] + entry["more_run_labels"]
        if more and (self.asking or self.queues[0].listed(labels)[1]):
            return Findings.undecided(more, gauges, notes)
        return Findings("This batch alone is not enough to decide", "open", gauges, notes)

    def _examined_for(self, summary: Summary) -> Examined:
        """Return the examined batch, with the run's summary as the latest labels leave it."""
        found = self._examined.result()
        return replace(found, loaded=replace(found.loaded, summary=summary))

    def _ask_for_the_target(self, is_wanted: bool, notes: list[str]) -> None:
        if is_wanted and not self.target:
            try:
                self.target = DidAdaptingHelp(self.run)
                self.queues += self.target.queues
            except AcclimateError as error:
                notes.append(f"The items of the run's target cannot be shown. {error}")
        self.asking = int(is_wanted and self.target is not None)

    def record(self, with_report: bool = True) -> None:
        """Add the batch's result to the history, which always draws the report too."""
        if self.target:
            self.target.record(with_report=False)
        record_batch(self.batch, self._examined_for(self.run.summary()), self.name, self.tolerance)
