"""A batch's status, from its own labels and from those of earlier batches that looked like it."""

from dataclasses import dataclass

from acclimate.console import counted
from acclimate.labels.harm import Harm
from acclimate.labels.measuring import FEWEST_LABELS
from acclimate.models.feature_space import sample
from acclimate.monitoring.drift import FEWEST_ITEMS, Examined, drift, seen
from acclimate.monitoring.scores import Score, Scored, score_of
from acclimate.store.features import LoadedRun, Sample
from acclimate.store.history import Entry, History, Kept

SHIFTS_RECALLED = 10
KEPT_ITEMS = 1000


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
    figures = {
        key: last[key] for key in last if key.startswith("estimated_") and "metric" not in key
    }
    return Judged(found.entry | figures | {"status": status, "reasons": reasons}, status != "ok")


def _sentences(
    score: Score, scored: Scored, value: float, harm: Harm, tolerance: float, looks_harmed: bool
) -> list[str]:
    stated = getattr(score.loaded.summary, f"estimated_{score.name}")
    finding = {
        "confirmed": "confirms",
        "ruled_out": "rules out",
        "unknown": "neither confirms nor rules out",
    }
    said = [
        f"By {counted(len(scored.truth), 'label')} the {score.name} is {score.written(value)}, "
        f"where the run states {score.written(stated)}. That {finding[harm]} a loss of more than "
        f"{score.written_loss(tolerance)}."
    ]
    if not scored.is_random:
        said.append("This assumes that the labelled items are typical of the batch.")
    summary = score.loaded.summary
    if harm == "unknown" and looks_harmed and not (summary.measured or summary.cross_validated):
        low, high = map(score.written, summary.estimated_interval)
        said.append(
            f"The run's own {score.name} may be anywhere from {low} to {high}. Audit it to narrow "
            "that."
        )
    return said


def _by_own_labels(
    loaded: LoadedRun,
    history: History,
    place: int,
    found: Examined,
    scored: Scored,
    tolerance: float,
) -> Judged:
    score, shifts = score_of(loaded), history.shifts()
    losses = score.losses(scored)
    if place < len(history.entries) and (before := history.entries[place]).get("labelled"):
        shift, number = before["shift_number"], before["number_in_shift"]
        test = before["test_number"]
    else:
        shift = len(shifts) if (known := _known_shift(loaded, history, found)) is None else known
        number, test = len(shifts.get(shift, ())), history.free_test()
    earlier = history.pooled_with(shift, number)
    tests = [*(history.entries[one]["test_number"] for one in earlier), test]
    batches = [*(history.kept(one).losses for one in earlier), losses]
    harm = score.harm(batches, scored.count, tests, tolerance)

    measured, looks_harmed = score.measured(losses), losses.mean() > score.limit(tolerance)
    value, (low, high) = getattr(measured, score.name), measured.interval
    status = {"confirmed": "update", "ruled_out": "ok"}.get(harm, found.entry["status"])
    if harm == "unknown" and len(losses) >= FEWEST_LABELS:
        differs = not low <= getattr(loaded.summary, f"estimated_{score.name}") <= high
        status = "audit" if status != "ok" or (looks_harmed and differs) else "ok"
    entry = found.entry | {
        "status": status,
        "reasons": found.changes + _sentences(score, scored, value, harm, tolerance, looks_harmed),
        "harm": harm,
        "labelled": len(losses),
        f"measured_{score.name}": value,
        "measured_metric": score.measured_metric(scored),
        "shift_number": shift,
        "number_in_shift": number,
        "test_number": test,
    }
    if len(losses) >= FEWEST_LABELS:
        entry |= measured.stated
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
        f"measured_{score_of(loaded).name}": None,
        "measured_metric": None,
    }
    return Judged(usual | result.entry, result.wants_labels, result.kept)
