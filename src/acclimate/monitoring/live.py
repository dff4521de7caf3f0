"""What the served labelling page asks about a monitored batch: is there harm?

Harm is a fall from the run's own accuracy. Where that is the more doubtful figure, the page asks
for items of the run's target instead, until it no longer is.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.console import counted, in_background
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.labels.live import DidAdaptingHelp, Findings, Form, Gauge, ItemQueue, unsettled
from acclimate.labels.scoring import FEWEST_LABELS
from acclimate.monitoring.harm import Judge
from acclimate.monitoring.monitor import (
    MOST_ITEMS,
    TOLERANCE,
    Batch,
    examine_batch,
    judged,
    label_files_of,
    record_batch,
)
from acclimate.report.headline import wording_of
from acclimate.store.history import Entry, History
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run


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
            "as a file and monitor that, or fill in its label file."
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
            raise AcclimateError(f"{batch.path} has changed since it was monitored. Do that again.")
        with run.locked(wait=True):
            record = LabelRecord(run)
            files = label_files_of(history, batch, record.of(batch.data, name))
            files.take_back()
            record.save()
        ids = pd.Index(batch.ids[:MOST_ITEMS])
        items = files.to_show(batch.items.select(batch.order[:MOST_ITEMS]))
        self.queues = [ItemQueue(files, "batch", ids, np.ones(len(ids)), items)]
        self.target: DidAdaptingHelp | None = None
        # Embedding the batch takes a while, and labelling need not wait for it.
        self._examined = in_background(lambda: examine_batch(run, batch))

    def findings(self) -> Findings:
        (loaded, found), batch = self._examined.result(), self.batch
        summary = self.target.summary() if self.target else self.run.summary()
        history, record = History(self.run), LabelRecord(self.run)
        place = history.place(self.name, batch.data)
        judge = Judge(replace(loaded, summary=summary), history, place, found, self.tolerance)
        labels, trained = record.of(batch.data, self.name), record.of(batch.data).trained
        entry = judged(judge, batch, labels, trained)[0]
        notes, words, gauges = entry["reasons"], wording_of(summary), []
        self._ask_for_the_target(bool(entry["more_run_labels"]), notes)
        if entry["harm"] == "unknown" and entry["labelled"] < min(FEWEST_LABELS, len(batch.ids)):
            more = min(FEWEST_LABELS, len(batch.ids)) - entry["labelled"]
            self.asking = 0
            return Findings(f"Measuring starts in {counted(more, 'label')}", notes=found.changes)
        form, key = Form.of_score(summary), f"estimated_{words.score}"
        if entry[key] is not None and entry["labelled"] >= FEWEST_LABELS:
            title = f"{words.noun.capitalize()} on this batch"
            gauges.append(Gauge.of(title, entry[key], entry["estimated_interval"], form))
        if summary.measured:
            own = getattr(summary, key), summary.estimated_interval
            gauges.append(Gauge.of("On the run's own target", *own, form))
        if entry["harm"] == "confirmed":
            return Findings("Settled: harm is confirmed", "bad", gauges, notes)
        if entry["harm"] == "ruled_out":
            return Findings("Settled: harm is ruled out", "good", gauges, notes)
        more = entry["more_labels"] + entry["more_run_labels"]
        can_go_on = self.asking or self.queues[0].listed(labels)[1]
        title = unsettled(more) if more and can_go_on else "This batch alone cannot settle it"
        return Findings(title, "open", gauges, notes)

    def _ask_for_the_target(self, is_wanted: bool, notes: list[str]) -> None:
        if is_wanted and not self.target:
            try:
                self.target = DidAdaptingHelp(self.run)
                self.queues += self.target.queues
            except AcclimateError as error:
                notes.append(f"Its items cannot be shown. {error}")
        self.asking = int(is_wanted and self.target is not None)

    def record(self, with_report: bool = True) -> None:
        """Add the batch's result to the history, which always draws the report too."""
        if self.target:
            self.target.record(with_report=False)
        loaded, found = self._examined.result()
        loaded = replace(loaded, summary=self.run.summary())
        record_batch(self.run, loaded, self.batch, found, self.name, self.tolerance)
