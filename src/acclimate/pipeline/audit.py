"""The audit of a finished run: drawing items to label, and scoring the labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.inputs import class_name
from acclimate.errors import AcclimateError
from acclimate.report.audit_page import write_audit_page
from acclimate.report.page import render_report
from acclimate.runtime.progress import warn
from acclimate.runtime.seeding import numpy_generator
from acclimate.runtime.settings import suggestion
from acclimate.storage.files import read_json, write_json
from acclimate.storage.run import Run
from acclimate.verdict.audit import Interval, draw, intervals

OTHER = "(other)"
"""The label for an item that belongs to none of the classes."""


@dataclass(frozen=True)
class _Predictions:
    ids: np.ndarray
    baseline: np.ndarray
    adapted: np.ndarray


def _predictions(run: Run, summary: dict[str, Any]) -> _Predictions:
    if not summary["counts"]["target"]:
        raise AcclimateError(
            f"The run in {run.folder} had no TARGET, so there is nothing to audit."
        )
    baseline = tables.read_predictions(run / "baseline_predictions.csv")
    adapted = baseline
    if "adapted" in summary["models"]:
        adapted = tables.read_predictions(run / "adapted_predictions.csv")
    return _Predictions(
        *(
            column.to_numpy(object)
            for column in (baseline["id"], baseline["label"], adapted["label"])
        )
    )


def _read_answers(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise AcclimateError(f"{path} does not exist.")
    frame = tables.read_table(path)
    columns = [tables.find_column(frame, name) for name in ("id", "label")]
    if None in columns:
        raise AcclimateError(
            f"{path} needs the columns 'id' and 'label' on its first line, as in audit.csv; it has "
            f"{tables.listing(frame.columns)}."
        )
    ids, labels = (frame[column].astype("string").fillna("") for column in columns)
    ids = ids.map(lambda cell: tables.from_text_cell(cell).replace("\\", "/"))
    return pd.DataFrame({"id": ids, "label": labels.map(class_name)})


def draw_sample(run: Run, size: int) -> dict[str, Any]:
    summary, sheet = run.summary(), run / "audit.csv"
    if size < 2:
        raise AcclimateError(f"--size must be at least 2, not {size}.")
    with run.locked():
        known = _predictions(run, summary)
        if sheet.exists() and (_read_answers(sheet)["label"] != "").any():
            raise AcclimateError(
                f"{sheet} already holds labels. Score them with --labels {sheet}, or move the file "
                "away to draw again."
            )
        # One seed for every size: a larger sample extends a smaller one, so no label is wasted.
        generator = numpy_generator("audit", run.record()["data"])
        positions = draw(known.baseline != known.adapted, size, generator)
        ids = known.ids[positions].tolist()
        write_json(run / "audit.json", {"positions": positions.tolist()})
        tables.write_csv(sheet, pd.DataFrame({"id": ids, "label": ""}))
        has_page = write_audit_page(run, ids, [*summary["classes"], OTHER])
    return {
        "size": len(ids),
        "sheet": str(sheet),
        "page": str(run / "audit.html") if has_page else None,
    }


def _class_of(label: str, classes: list[str], path: Path) -> str:
    """Typed labels may differ in case, and spreadsheets turn 007 into 7."""

    def loose(text: str) -> str:
        return str(int(text)) if text.isdecimal() else text.casefold()

    matches = [label] if label in classes else [c for c in classes if loose(c) == loose(label)]
    if len(matches) != 1:
        raise AcclimateError(
            f"{label!r} in {path} is not one of the run's classes. "
            f"{suggestion(label, classes[:50])} "
            f"Write {OTHER} for an item of no class."
        )
    return matches[0]


def _labelled_sample(
    run: Run, ids: np.ndarray, path: Path, classes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    answers = _read_answers(path)
    if not (run / "audit.json").exists():
        raise AcclimateError(
            f"No sample has been drawn. First run: acclimate audit {run.folder} --size 50"
        )
    drawn = np.array(read_json(run / "audit.json")["positions"])
    answers = answers[answers["label"] != ""]
    sampled = answers["id"].isin(ids[drawn])
    if not sampled.all():
        # Items that a person chose are no random sample, and would void the intervals.
        strays = tables.listing(answers["id"][~sampled], 3)
        warn(f"Ignoring labels in {path} for items outside the drawn sample: {strays}.")
    answers = answers[sampled]
    answers = answers.assign(
        label=[_class_of(label, [*classes, OTHER], path) for label in answers["label"]]
    )
    answers = answers.drop_duplicates()
    if (repeated := answers["id"].duplicated()).any():
        raise AcclimateError(
            f"{path} gives different labels to {tables.listing(answers['id'][repeated])}."
        )
    if answers.empty:
        raise AcclimateError(f"{path} has no labels for the drawn items. Fill in its label column.")
    truth = answers.set_index("id")["label"].reindex(ids[drawn])
    if truth.isna().any():
        warn(
            f"{truth.isna().sum()} of the {len(drawn)} drawn items have no label. The intervals "
            "hold only if those were not skipped for being hard."
        )
    return drawn[truth.notna().to_numpy()], truth.dropna().to_numpy(object)


def _reason(gain: Interval, labelled: int) -> tuple[str, str]:
    word = "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "unsure"
    doubt = " That range includes zero." if word == "unsure" else ""
    return word, (
        f"By your {labelled} labels, adapting changed accuracy by {100 * gain.estimate:+.1f} "
        f"points (95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}).{doubt}"
    )


def score_labels(run: Run, path: Path) -> dict[str, Any]:
    summary = run.summary()
    with run.locked():
        known = _predictions(run, summary)
        positions, truth = _labelled_sample(run, known.ids, path, summary["classes"])
        delivered = getattr(known, summary["delivered"])
        gain, accuracy = intervals(known.baseline, known.adapted, delivered, positions, truth)
        word, reason = _reason(gain, len(truth))
        reasons = [reason]
        if word == ("hurt" if summary["delivered"] == "adapted" else "helped"):
            better = "baseline" if word == "hurt" else "adapted"
            reasons.append(
                f"The run's other model is the better one: use --model {better} with predict and "
                f"export, and {better}_predictions.csv."
            )
        result = {
            "verdict": word,
            "gain": gain.estimate,
            "gain_interval": [gain.low, gain.high],
            "accuracy": accuracy.estimate,
            "accuracy_interval": [accuracy.low, accuracy.high],
            "labelled": len(truth),
            "reasons": reasons,
        }
        replaced = {
            "verdict": word,
            "reasons": reasons,
            "estimated_accuracy": accuracy.estimate,
            "estimated_interval": result["accuracy_interval"],
            "assumptions": "These are 95% intervals for the run's target items. They assume that "
            "your labels are right.",
        }
        summary.setdefault("before_audit", {key: summary[key] for key in replaced})
        summary |= replaced | {"audit": result}
        write_json(run / "summary.json", summary)
        render_report(run, summary)
    return result
