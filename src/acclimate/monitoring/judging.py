"""A batch's status, from its own labels and from those of earlier batches that looked like it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from acclimate.data.domains import class_numbers
from acclimate.geometry.scaling import sample
from acclimate.labelling.confidence import stream_interval
from acclimate.labelling.intervals import Interval
from acclimate.labelling.measuring import FEWEST_LABELS
from acclimate.monitoring.drift import drift, seen
from acclimate.monitoring.examining import FEWEST_ITEMS, Examined
from acclimate.monitoring.harm import Harm, judge_harm
from acclimate.monitoring.history import Entry, History, Kept
from acclimate.runtime.wording import counted
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.tasks.classification.metrics import score

SHIFTS_RECALLED = 10
KEPT_ITEMS = 1000


@dataclass(frozen=True)
class Scored:
    """A batch's labelled items, in random order."""

    predictions: np.ndarray
    truth: np.ndarray
    count: int
    """Of all its items."""
    is_random: bool
    """False if the user picked some of them."""


@dataclass(frozen=True)
class Judged:
    entry: Entry
    wants_labels: bool
    kept: Kept | None = None


def _known_shift(loaded: LoadedRun, history: History, found: Examined) -> int | None:
    """The number of the labelled shift that the batch looks like. Having none is a shift too."""
    has_moved, batch = bool(found.entry["shift"]), None
    firsts = {number: places[0] for number, places in sorted(history.shifts().items())}
    alike = [
        number
        for number, place in firsts.items()
        if bool(history.entries[place]["shift"]) == has_moved
    ]
    for number in reversed(alike[-SHIFTS_RECALLED:]):
        if not has_moved:
            return number
        kept, batch = history.kept(firsts[number]), batch or seen(loaded, found.sample)
        earlier = seen(loaded, Sample({loaded.delivered: kept.features}, kept.rows))
        if len(kept.features) >= FEWEST_ITEMS and not drift(earlier, batch).distance:
            return number
    return None


def _by_earlier_labels(
    history: History, shift: int | None, found: Examined, tolerance: float
) -> Judged:
    """For a batch that has none of its own."""
    entries = [
        history.entries[place] for place in history.shifts().get(-1 if shift is None else shift, [])
    ]
    settled = [one for one in entries if one["harm"] != "unknown" and not one.get("data_faults")]
    has_moved = bool(found.entry["shift"])
    if settled and (last := settled[-1])["harm"] == "confirmed":
        status, said = "update" if has_moved else "audit", "confirmed harm"
    elif settled and has_moved and last["tolerance"] <= tolerance:
        status, said = "ok", "ruled harm out"
    else:
        return Judged(found.entry, has_moved)
    reasons = [*found.changes, f"It looks like {last['name']!r}, where labels {said}."]
    figures = {key: last[key] for key in ("estimated_accuracy", "estimated_interval")}
    return Judged(found.entry | figures | {"status": status, "reasons": reasons}, status != "ok")


def _measured_metric(loaded: LoadedRun, scored: Scored) -> dict[str, Any] | None:
    model, rule = loaded.models[loaded.delivered], loaded.summary.decision
    if rule.metric == "accuracy":
        return None
    chosen, truth = (
        model.decision.choose(scored.predictions),
        class_numbers(scored.truth, model.classes),
    )
    found = score(rule.metric, model.decision.positive, scored.predictions, chosen, truth)
    return {"name": rule.metric, "positive": rule.positive, "score": found}


def _sentences(
    loaded: LoadedRun, scored: Scored, accuracy: float, harm: Harm, tolerance: float
) -> list[str]:
    stated, points = loaded.summary.estimated_accuracy, counted(100 * tolerance, "point")
    finding = {
        "confirmed": f"That confirms a loss of more than {points}.",
        "ruled_out": f"That rules out a loss of more than {points}.",
        "unknown": f"That neither confirms nor rules out a loss of more than {points}.",
    }
    said = [
        f"By {counted(len(scored.truth), 'label')} the accuracy is {accuracy:.0%}, where the run "
        f"states {stated:.0%}. {finding[harm]}"
    ]
    if not scored.is_random:
        said.append("This assumes that the labelled items are typical of the batch.")
    low = loaded.summary.estimated_interval[0]
    if harm == "unknown" and accuracy < stated - tolerance and stated - low > 2 * tolerance:
        said.append(f"The run's own accuracy may be as low as {low:.0%}. Audit it to narrow that.")
    return said


def _by_own_labels(
    loaded: LoadedRun,
    history: History,
    place: int,
    found: Examined,
    scored: Scored,
    tolerance: float,
) -> Judged:
    model, summary, shifts = loaded.models[loaded.delivered], loaded.summary, history.shifts()
    losses = (
        np.array(model.classes, object)[model.decision.choose(scored.predictions)] != scored.truth
    ).astype(float)
    if place < len(history.entries) and (before := history.entries[place]).get("labelled"):
        shift, number = before["shift_number"], before["number_in_shift"]
        test = before["test_number"]
    else:
        shift = len(shifts) if (known := _known_shift(loaded, history, found)) is None else known
        number, test = len(shifts.get(shift, ())), history.free_test()
    earlier = history.pooled_with(shift, number)
    tests = [*(history.entries[one]["test_number"] for one in earlier), test]
    batches = [*(history.kept(one).losses for one in earlier), losses]
    low, high = summary.estimated_interval
    stated = Interval(1 - summary.estimated_accuracy, 1 - high, 1 - low)
    harm = judge_harm(batches, scored.count, tests, stated, tolerance)

    measured = stream_interval(1 - losses)
    looks_harmed = losses.mean() > stated.estimate + tolerance
    status = {"confirmed": "update", "ruled_out": "ok"}.get(harm, found.entry["status"])
    if harm == "unknown" and len(losses) >= FEWEST_LABELS:
        status = (
            "audit"
            if status != "ok" or (looks_harmed and measured.high < summary.estimated_accuracy)
            else "ok"
        )
    entry = found.entry | {
        "status": status,
        "reasons": found.changes + _sentences(loaded, scored, measured.estimate, harm, tolerance),
        "harm": harm,
        "labelled": len(losses),
        "measured_accuracy": measured.estimate,
        "measured_metric": _measured_metric(loaded, scored),
        "shift_number": shift,
        "number_in_shift": number,
        "test_number": test,
    }
    if len(losses) >= FEWEST_LABELS:
        entry |= {
            "estimated_accuracy": measured.estimate,
            "estimated_interval": list(measured.range),
        }
    room = KEPT_ITEMS if found.entry["shift"] and not number else 0
    kept = Kept(
        losses,
        sample(found.sample.features[loaded.delivered], room),
        sample(found.sample.rows, room),
    )
    return Judged(entry, harm == "unknown" and bool(found.entry["shift"] or looks_harmed), kept)


def judged(
    loaded: LoadedRun,
    history: History,
    place: int,
    found: Examined,
    scored: Scored,
    tolerance: float,
) -> Judged:
    """`place` is the batch's in the history, which may not have it yet."""
    if len(scored.truth):
        result = _by_own_labels(loaded, history, place, found, scored, tolerance)
    else:
        result = _by_earlier_labels(history, _known_shift(loaded, history, found), found, tolerance)
    usual = {
        "harm": "unknown",
        "tolerance": tolerance,
        "labelled": 0,
        "measured_accuracy": None,
        "measured_metric": None,
    }
    return Judged(usual | result.entry, result.wants_labels, result.kept)
