"""Reading inputs for a finished run: its own target again, or new ones in the same way."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from acclimate.data.inputs import Input
from acclimate.data.items import Items, Margins
from acclimate.data.label_files import OTHER
from acclimate.data.options import Reading
from acclimate.data.tables import from_text_cell
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, RESTORE, atomic_path, check_version
from acclimate.modalities.reading import read
from acclimate.models.priors import balance
from acclimate.models.tasks import thresholds as triage
from acclimate.models.tasks.decision import usual_positive
from acclimate.models.tasks.metrics import Decision
from acclimate.store.run import Run
from acclimate.store.summary import Role, Summary

# RUN/target.arrow: a target that was given in memory, for the labelling page to show.

FILE = "target.arrow"
MOST_CELLS = 50_000_000


def _column(cells: pd.Series) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, UnicodeError, OverflowError):  # Cells of several types.
        return pa.array(cells.map(lambda cell: ascii(cell).strip("'"), na_action="ignore"))


def save_target(run: Run, items: Items) -> None:
    """Tables, texts and lists of files. The features of anything larger are enough to update by."""
    content, aside = items.content, items.margins.aside
    if isinstance(content, pd.DataFrame):
        form, frame = "table", content
    elif isinstance(content, list):
        form, frame = "files", pd.DataFrame({"path": [str(path.resolve()) for path in content]})
    elif content.ndim == 1 and isinstance(content[0], str):
        form, frame = "texts", pd.DataFrame({"text": content})
    else:
        return
    if frame.size > MOST_CELLS:
        return
    parts = [pd.DataFrame({"id": items.ids}), frame, *([] if aside is None else [aside])]
    columns = [(str(name), _column(cells)) for part in parts for name, cells in part.items()]
    notes = {"version": FORMAT_VERSION, "kind": items.kind, "form": form, "width": frame.shape[1]}
    names, arrays = zip(*columns, strict=True)
    table = pa.table(list(arrays), list(names), metadata={"acclimate": json.dumps(notes)})
    with atomic_path(run / FILE) as scratch:
        feather.write_feather(table, str(scratch))


def load_target(run: Run) -> Items | None:
    if not (path := run / FILE).exists():
        return None
    try:
        table = feather.read_table(str(path), memory_map=False)
        table.validate(full=True)
        notes = json.loads(table.schema.metadata[b"acclimate"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AcclimateError(f"{path} is damaged. {RESTORE}") from error
    check_version(notes["version"], path)
    ids, end = table.column(0).to_numpy(), 1 + notes["width"]
    frame, aside = (
        table.select(range(*ends)).to_pandas() for ends in ((1, end), (end, table.num_columns))
    )
    content: pd.DataFrame | np.ndarray | list[Path] = frame
    if notes["form"] == "files":
        content = list(map(Path, frame["path"]))
    elif notes["form"] == "texts":
        content = frame["text"].to_numpy(object)
    margins = Margins(aside=aside if aside.shape[1] else None)
    return Items("the run's target", ids, content, kind=notes["kind"], margins=margins)


# Reading inputs for a finished run: its own target again, or new ones in the same way.


def read_like(run: Run, given: Input, labelled: bool = False, is_source: bool = False) -> Items:
    record = run.record()
    reading, kind = Reading.of_run(record), record["kind"]
    return read(given, labelled=labelled, reading=reading, like=kind, is_source=is_source)


def read_target(run: Run) -> Items:
    record = run.record()
    if not record["target"]:
        if (kept := load_target(run)) is None:
            raise AcclimateError("The target was given in memory, not as a file.")
        return kept
    items = read_like(run, record["target"])
    if items.fingerprint(saved := record["data"]["target"]) != saved:
        raise AcclimateError(f"{record['target']} has changed since the run.")
    return items


def with_ids(items: Items, ids: np.ndarray) -> Items:
    """The items that have those ids of predictions.csv, in that order."""
    place_of = {str(name): place for place, name in enumerate(items.ids)}
    if missing := [name for name in ids if name not in place_of]:
        raise AcclimateError(f"{items.name} no longer has the item {missing[0]!r}.")
    return items.select(np.array([place_of[name] for name in ids], np.int64))


# What a model said about its run's own target, and how much of that is likely to be right.


@dataclass(frozen=True)
class Predicted:
    classes: tuple[str, ...]
    chosen: np.ndarray
    """Positions among the classes."""
    confidence: np.ndarray
    probabilities: np.ndarray | None
    """(N, classes). A file gives them only with two classes, or a metric other than accuracy."""
    shares: np.ndarray | None = None
    """The classes' usual ones, where the probabilities may be weighted away from them."""

    @classmethod
    def of(
        cls,
        classes: tuple[str, ...],
        probabilities: np.ndarray,
        rule: Decision,
        shares: np.ndarray | None,
    ) -> Self:
        chosen, confidence = rule.choose(probabilities), rule.confidence(probabilities)
        return cls(classes, chosen, confidence, probabilities, shares)

    @classmethod
    def of_run(
        cls, run: Run, classes: tuple[str, ...], role: Role, shares: np.ndarray | None
    ) -> Self:
        """In the order of predictions.csv, and with its six digits."""
        path, columns = run / f"{role}_predictions.csv", [f"p_{name}" for name in classes]
        try:
            table = pd.read_csv(
                path,
                usecols=lambda name: name != "id",
                dtype={"label": str},
                na_filter=False,
            )
            (codes, names), confidence = (
                table["label"].factorize(),
                table["confidence"].to_numpy(float),
            )
            numbers = [classes.index(from_text_cell(name)) for name in names]
        except (OSError, ValueError, KeyError) as error:
            raise AcclimateError(
                f"{path} is missing or damaged. Restore it from a copy."
            ) from error
        chosen, probabilities = np.array(numbers, int)[codes], None
        if set(columns) <= set(table.columns):
            probabilities = table[columns].to_numpy(float)
        elif len(classes) == 2:
            is_chosen = chosen[:, None] == np.arange(2)
            probabilities = np.where(is_chosen, confidence[:, None], 1 - confidence[:, None])
        return cls(classes, chosen, confidence, probabilities, shares)

    @property
    def priority(self) -> np.ndarray:
        """The confidence by which items are accepted. One of no known class never is."""
        is_other = np.array(self.classes, object)[self.chosen] == OTHER
        return np.where(is_other, triage.NEVER, self.confidence)

    def error_chances(self, accuracy: float | None) -> np.ndarray:
        confidence = self.confidence
        if self.shares is not None and self.probabilities is not None:
            balanced = balance(self.probabilities, self.shares, 1, iterations=100)
            confidence = balanced[np.arange(len(balanced)), self.chosen]
        return triage.error_chances(confidence, accuracy)

    def chances_of(self, positive: int, accuracy: float | None) -> np.ndarray:
        """That each item is of that class. A label's errors are shared among the other classes."""
        assert self.probabilities is not None
        wrong = self.error_chances(accuracy)
        others = self.probabilities.clip(1e-9)
        others[np.arange(len(others)), self.chosen] = 0
        share = others[:, positive] / others.sum(1)
        return np.where(self.chosen == positive, 1 - wrong, wrong * share)


def usual_shares(summary: Summary, role: Role) -> np.ndarray | None:
    """For the user's estimator, which may have been given class weights. Ours are calibrated."""
    is_theirs = summary.own_estimator and role == "baseline"
    return np.array(summary.source_shares) if is_theirs else None


def best_known_accuracy(summary: Summary, role: Role) -> float:
    """By the audit if there is one."""
    if audit := summary.measured:
        if role in audit.accuracies:
            return audit.accuracies[role].accuracy
        if role == summary.delivered:
            return audit.accuracy
    return summary.estimates[role].accuracy


def positive_class(summary: Summary) -> int | None:
    """The one that the user named, or else the usual one of two."""
    if summary.decision.positive is not None:
        return summary.classes.index(summary.decision.positive)
    known = [name for name in summary.classes if name != OTHER]
    if (usual := usual_positive(known, np.array(summary.source_shares))) is None:
        return None
    return summary.classes.index(known[usual])
