"""Testing by labels whether a batch does harm, and setting the batch's status from the answer.

Harm is a mean loss that exceeds the run's own by more than the tolerance. Batches that look alike
are one *shift*, and pool their labels. Each labelled batch starts a test, which the later batches
of its shift continue. Over all tests, the chance of ever confirming harm falsely is at most LEVEL,
however long the history is and however often a batch is scored. A test that confirms harm passes
its share of that chance on, as in Wiens' fallback procedure.
"""

from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Literal

import numpy as np
from scipy.special import betaincinv

from acclimate.console import counted
from acclimate.files import load_arrays, save_arrays
from acclimate.labels.intervals import Interval, labels_for, mean_interval, stream_bound
from acclimate.labels.scoring import FEWEST_LABELS, Scorer
from acclimate.models.feature_space import SMALL_SAMPLE, sample
from acclimate.monitoring.drift import Examined, drift, seen
from acclimate.report.headline import AUDIT_SIZE, wording_of
from acclimate.store.features import Sample
from acclimate.store.feed import FEWEST_ITEMS
from acclimate.store.history import Entry, History
from acclimate.store.summary import LEVEL, Summary

Harm = Literal["confirmed", "ruled_out", "unknown"]
FINDINGS = {
    "confirmed": "The labels confirm",
    "ruled_out": "The labels rule out",
    "unknown": "Allowing for the margins of error, the labels cannot yet confirm or rule out",
}
SHARPER_TEST = "The 95% interval still includes that limit, but the test for harm is more precise."
POOLED = 10
"""The most batches whose labels count together."""
PLANNED_LOOK = 2 * AUDIT_SIZE
PLANNED_SHARE = 0.7
"""An exact test at a number of labels that is fixed in advance has more power than one that holds
at any number. So this share of the level goes to one exact test, after two full label files."""
CAP = 4
"""The test needs bounded losses, so errors count up to this many times the stated one."""
SHIFTS_RECALLED = 10


@dataclass(frozen=True)
class Finding:
    harm: Harm
    doubt: float = 0
    """If harm is unknown: the margin of error of the batch's mean loss, towards the limit."""


def judge_harm(
    batches: list[np.ndarray], size: int, tests: list[int], stated: Interval, tolerance: float
) -> Finding:
    """Test the last of `batches`, which has `size` items in all, against the `stated` mean loss.

    `batches` are the latest labelled batches of one shift. Each holds the losses, from 0 to 1, of
    its labelled items in random order. `tests` has the number of the test that each one started.
    A loss is NaN for "cannot tell", and then counts against whichever answer is being tested.
    """
    last, limit = batches[-1], stated.estimate + tolerance
    if np.nanmean(last) > limit:
        doubts = []
        for first, number in enumerate(tests):
            # These shares add up to 1 over all numbers, and fall slowly after the first.
            share = 2.5 / ((number + 4) * (number + 5)) if number else 0.5
            told = np.concatenate(batches[first:])
            losses = np.nan_to_num(told)
            below = max(0, losses.mean() - _least_mean(losses, LEVEL * share))
            # The margins of this loss and of the stated one add as variances (Newcombe 1998).
            if losses.mean() - np.hypot(below, stated.high - stated.estimate) > limit:
                return Finding("confirmed")
            doubts.append(below + np.nanmean(told) - losses.mean())
        return Finding("unknown", doubts[-1])
    # Either the rest of this very batch cannot make up the difference, or its shift is harmless.
    most = mean_interval(np.ones(size), np.arange(len(last)), last, level=2 * LEVEL).high
    losses = np.nan_to_num(np.concatenate(batches), nan=1)
    is_harmless = max(losses.mean(), 1 - _least_mean(1 - losses, LEVEL)) <= limit
    is_whole = len(last) == size and not np.isnan(last).any()
    if most <= limit or is_whole or is_harmless:
        return Finding("ruled_out")
    return Finding("unknown", most - np.nanmean(last))


def _least_mean(values: np.ndarray, level: float) -> float:
    """Return a lower bound on the mean. Values of 0 and 1 also get the one exact test."""
    if not np.isin(values, (0, 1)).all():
        return stream_bound(values, level)
    bound = stream_bound(values, level * (1 - PLANNED_SHARE))
    ones = values[:PLANNED_LOOK].sum()
    if len(values) < PLANNED_LOOK or not ones:
        return bound
    return max(bound, float(betaincinv(ones, PLANNED_LOOK + 1 - ones, level * PLANNED_SHARE)))


def _reference_loss(scorer: Scorer) -> tuple[Interval, str]:
    """Return the mean loss that a batch is compared with, and the words that introduce it.

    If the run's estimate for its target is too vague, the loss on the source is used instead, as
    far as the estimate's interval allows.
    """
    summary, stated = scorer.summary, scorer.stated_loss
    known = max(stated.low, 1 - summary.source_accuracy)
    if wording_of(summary).is_vague(stated.range) and known < stated.estimate:
        return replace(stated, estimate=known), "the run's figure is uncertain, but may be up to"
    return stated, "the run reports"


def _labels_needed(
    summary: Summary, excess: float, margins: tuple[float, float], count: int, size: int
) -> tuple[Entry, str]:
    """Return about how many more labels would decide on harm and for which items, with a sentence.

    The labels of `count` of the batch's `size` items put its mean loss `excess` above the limit.
    `margins` are the margins of error of that mean loss and of the run's own. Labels are asked for
    where the margin is larger.
    """
    (doubt, own), words, interval = margins, wording_of(summary), summary.estimated_interval
    uncertain = f"The run's own {words.noun} could be anywhere from {words.span(interval)}"
    # Once the batch has no items left, the run's are the only ones that can help.
    is_exhausted = count == size and (doubt < excess or own > doubt / 2)
    if own and (own > doubt or is_exhausted) and (more := _run_labels(summary, excess, *margins)):
        advice = f"Label about {counted(more, 'more item')} of the run's own target."
        return {"more_run_labels": more}, f"{uncertain}, which is too wide to decide. {advice}"
    if own >= excess > 0 and (own > doubt or count == size):
        return {}, f"{uncertain}, and no target items are left to label to narrow that."
    wanted, left = np.sqrt(max(0, excess**2 - own**2)) or doubt / 2, size - count
    more = labels_for(doubt, wanted, count, np.inf if excess > 0 else size) - count
    more = max(more, min(FEWEST_LABELS, left) or FEWEST_LABELS)
    said = f"About {counted(more, 'more label')} should be enough to decide."
    if more > left:
        said += (
            f" This batch has {counted(left, 'unlabelled item')}, so also label later batches like "
            "it. Their labels are counted together with these."
        )
    return {"more_labels": more}, said


def _run_labels(summary: Summary, excess: float, doubt: float, own: float) -> int:
    """Return how many more target labels would narrow the run's `own` margin enough, if any can."""
    asked = summary.audit.labelled + summary.audit.cannot_tell if summary.audit else 0
    left = summary.counts.target - asked - (summary.update.labels if summary.update else 0)
    needed = AUDIT_SIZE
    if summary.measured:
        wanted = np.sqrt(excess**2 - min(doubt, excess / 2**0.5) ** 2)
        needed = labels_for(own, wanted, asked, asked + left)
    return min(max(needed - asked, FEWEST_LABELS), max(left, 0))


@dataclass(frozen=True)
class Judge:
    """Judges one batch by its own labels, and by those of earlier batches that looked like it.

    `by_labels` and `by_earlier_labels` both return the fields that change in the batch's entry, and
    whether to ask for more labels.
    """

    history: History
    place: int
    """The batch's position in the history, which may not hold it yet."""
    found: Examined
    tolerance: float

    def by_earlier_labels(self) -> tuple[Entry, bool]:
        """Judge a batch that has no labels by the last finding for its shift."""
        entries = [self.history.entries[one] for one in self._shifts().get(self._shift(), [])]
        decided = [one for one in entries if one["harm"] != "unknown" and not one["data_faults"]]
        last, has_moved = decided[-1] if decided else {}, self.found.has_moved
        if last and last["harm"] == "confirmed":
            status, said = "update" if has_moved else "audit", "confirmed"
        elif last and has_moved and last["tolerance"] <= self.tolerance:
            status, said = "ok", "ruled out"
        else:
            return {}, has_moved
        reason = f"This batch looks like {last['name']!r}, an earlier one whose labels {said} harm."
        keys = f"estimated_{Scorer.of(self.found.loaded).name}", "estimated_interval"
        fields = {"status": status, "reasons": [*self.found.changes, reason]}
        return fields | {key: last[key] for key in keys}, status != "ok"

    def by_labels(self, losses: np.ndarray, size: int, is_random: bool) -> tuple[Entry, bool]:
        """Judge a batch of `size` items by the `losses` of its labelled ones, in random order.

        A loss is NaN where the labeller could not tell, but at least one is known.
        """
        scorer, numbers = Scorer.of(self.found.loaded), self._test_numbers()
        (stated, whose), earlier = _reference_loss(scorer), self._pooled(numbers)
        allowed, cap, change = self.tolerance, 1.0, "a drop of more than the {:g}-point tolerance"
        if not scorer.summary.classes:
            allowed, cap = self.tolerance * stated.estimate, CAP * stated.high + 1e-300
            change = "a rise of more than the {:g}% tolerance"
        batches = [*(self._kept(place)["losses"] for place in earlier), losses]
        entries = [*(self.history.entries[place] for place in earlier), numbers]
        tests = [entry["test_number"] for entry in entries]
        capped = [(one / cap).clip(max=1) for one in batches]
        found = judge_harm(capped, size, tests, stated.mapped(1 / cap), allowed / cap)
        excess = float(np.nanmean(losses)) - stated.estimate - allowed
        # The cap on errors must not make a batch look harmless whose plain mean is over the limit.
        harm = "unknown" if found.harm == "ruled_out" and excess > 0 else found.harm

        measured, count = scorer.score_of_sample(losses), int(np.sum(~np.isnan(losses)))
        claimed, limit = (scorer.as_score(stated.mapped(1, by)).estimate for by in (0, allowed))
        value, (low, high) = getattr(measured, scorer.name), measured.interval
        words, is_measured = wording_of(scorer.summary), count >= FEWEST_LABELS
        reasons = [
            f"On {counted(count, 'labelled item')}, the batch's {words.noun} is "
            f"{words.number(value)}. For comparison, {whose} {words.number(claimed)}. "
            f"{FINDINGS[harm]} {change.format(100 * self.tolerance)}."
        ]
        if earlier:
            reasons.append("That test also counts the labels of earlier, similar batches.")
        if harm != "unknown" and is_measured and low < limit < high:
            reasons.append(SHARPER_TEST)
        if not is_random:
            reasons.append("This assumes that the labelled items are typical of the batch.")
        fields: Entry = {"harm": harm, "more_labels": 0, "more_run_labels": 0}
        status = {"confirmed": "update", "ruled_out": "ok"}.get(harm, self.found.entry["status"])
        if harm == "unknown":
            margins = cap * found.doubt, stated.high - stated.estimate if excess > 0 else 0
            needs, reason = _labels_needed(scorer.summary, excess, margins, len(losses), size)
            fields, reasons = fields | needs, [*reasons, reason]
        if harm == "unknown" and is_measured:
            is_worse = excess > 0 and not low <= claimed <= high
            status = "audit" if status != "ok" or is_worse else "ok"
        # Too few labels leave the status as it was without them, and so its reasons too.
        is_decided = is_measured or harm != "unknown"
        first = self.found.changes if is_decided else self.found.entry["reasons"]
        fields |= {"status": status, "reasons": first + reasons, "labelled": count}
        fields |= {f"measured_{scorer.name}": value} | numbers
        fields |= measured.stated if is_measured else {}
        return fields, harm == "unknown" and (self.found.has_moved or excess > 0)

    def keep(self, losses: np.ndarray, entry: Entry) -> None:
        """Save a batch's losses. A shift's first batch also saves items, to recognise it by."""
        room = SMALL_SAMPLE if self.found.has_moved and not entry["number_in_shift"] else 0
        features, rows = self.found.seen.features, self.found.sample.rows
        arrays = {"losses": losses, "features": sample(features, room), "rows": sample(rows, room)}
        save_arrays(self.history.run / f"{self.history.stem(self.place)}.safetensors", arrays, {})

    def _kept(self, place: int) -> dict[str, np.ndarray]:
        return load_arrays(self.history.run / f"{self.history.stem(place)}.safetensors")[0]

    def _shifts(self) -> dict[int, list[int]]:
        """Return the places of each shift's labelled batches, the first to be labelled first."""
        entries, shifts = self.history.entries, dict[int, list[int]]()
        places = [place for place, entry in enumerate(entries) if entry["labelled"]]
        for place in sorted(places, key=lambda place: entries[place]["number_in_shift"]):
            shifts.setdefault(entries[place]["shift_number"], []).append(place)
        return shifts

    def _shift(self) -> int:
        """Return the number of the labelled shift that the batch looks like, or else a new one.

        All batches that have not moved count as one shift too.
        """
        loaded, shifts, has_moved = self.found.loaded, self._shifts(), self.found.has_moved
        firsts = {number: self.history.entries[places[0]] for number, places in shifts.items()}
        alike = [number for number in sorted(shifts) if bool(firsts[number]["shift"]) == has_moved]
        for number in reversed(alike[-SHIFTS_RECALLED:]):
            if not has_moved:
                return number
            kept = self._kept(shifts[number][0])
            if len(kept["features"]) >= FEWEST_ITEMS:
                earlier = seen(loaded, Sample({loaded.delivered: kept["features"]}, kept["rows"]))
                if not drift(earlier, self.found.seen).distance:
                    return number
        return len(shifts)

    def _test_numbers(self) -> Entry:
        """Return the numbers of the batch's shift, of its turn in that shift, and of its test.

        They are set when the batch gets its first labels, and never change.
        """
        entries, keys = self.history.entries, ("shift_number", "number_in_shift", "test_number")
        if self.place < len(entries) and entries[self.place]["labelled"]:
            return {key: entries[self.place][key] for key in keys}
        # A test that has confirmed harm is over, which frees its number.
        held = {one.get("test_number") for one in entries if one["harm"] != "confirmed"}
        shift, test = self._shift(), next(number for number in count() if number not in held)
        return dict(zip(keys, (shift, len(self._shifts().get(shift, ())), test), strict=True))

    def _pooled(self, numbers: Entry) -> list[int]:
        """Return the places of the earlier batches whose labels count for this one.

        Labels that have already confirmed harm are not used again for later batches.
        """
        entries, places = self.history.entries, self._shifts().get(numbers["shift_number"], [])
        latest_first = places[: numbers["number_in_shift"]][1 - POOLED :][::-1]
        return list(takewhile(lambda n: entries[n]["harm"] != "confirmed", latest_first))[::-1]
