"""Whether labels show that a batch costs more than the user tolerates, and the status that follows.

Harm is a mean loss more than the tolerance above the one that the run states. Batches that look
alike are one *shift*, and pool their labels. Each labelled batch starts a test, which the later
batches of its shift carry on. All tests share one chance of LEVEL that any ever confirms harm
falsely, however long the history is and however often a batch is scored. A test that confirms harm
hands its share on, as in Wiens' fallback procedure.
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
from acclimate.store.features import LoadedRun, Sample
from acclimate.store.feed import FEWEST_ITEMS
from acclimate.store.history import Entry, History
from acclimate.store.summary import LEVEL

Harm = Literal["confirmed", "ruled_out", "unknown"]
FINDINGS = {
    "confirmed": "confirms",
    "ruled_out": "rules out",
    "unknown": "neither confirms nor rules out",
}
POOLED = 10
"""The most batches whose labels count together."""
PLANNED_LOOK = 2 * AUDIT_SIZE
PLANNED_SHARE = 0.7
"""An exact test at a count that is fixed in advance is sharper than one for any count. So most of
the level is spent after two full label files."""
CAP = 4
"""The test needs bounded losses, so errors count up to this many times the stated one."""
SHIFTS_RECALLED = 10


@dataclass(frozen=True)
class Finding:
    harm: Harm
    doubt: float = 0
    """While harm is unknown: how far the batch's mean loss may lie towards the other answer."""


def judge_harm(
    batches: list[np.ndarray], size: int, tests: list[int], stated: Interval, tolerance: float
) -> Finding:
    """Test the last of `batches`, which has `size` items in all, against the `stated` mean loss.

    They are one shift's latest labelled batches, each as the losses from 0 to 1 of its labelled
    items in random order. `tests` has the number of the test that each of them started. A loss of
    NaN could not be told, and so counts against whichever answer is being tested.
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
            # The doubts about this loss and the stated one add as variances (Newcombe 1998).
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
    if not np.isin(values, (0, 1)).all():
        return stream_bound(values, level)
    bound = stream_bound(values, level * (1 - PLANNED_SHARE))
    ones = values[:PLANNED_LOOK].sum()
    if len(values) < PLANNED_LOOK or not ones:
        return bound
    return max(bound, float(betaincinv(ones, PLANNED_LOOK + 1 - ones, level * PLANNED_SHARE)))


@dataclass(frozen=True)
class Judge:
    """Weighs the labels for one batch: its own, and those of earlier batches that looked like it.

    Both ways of judging return the fields that change in the batch's entry, and whether to ask for
    more labels.
    """

    loaded: LoadedRun
    history: History
    place: int
    """The batch's position in the history, which may not hold it yet."""
    found: Examined
    tolerance: float

    def by_earlier_labels(self) -> tuple[Entry, bool]:
        """Judge a batch that has no labels by the last finding for its shift."""
        entries = [self.history.entries[one] for one in self._shifts().get(self._shift(), [])]
        settled = [one for one in entries if one["harm"] != "unknown" and not one["data_faults"]]
        last, has_moved = settled[-1] if settled else {}, self.found.has_moved
        if last and last["harm"] == "confirmed":
            status, said = "update" if has_moved else "audit", "confirmed harm"
        elif last and has_moved and last["tolerance"] <= self.tolerance:
            status, said = "ok", "ruled harm out"
        else:
            return {}, has_moved
        reasons = [*self.found.changes, f"It looks like {last['name']!r}, where labels {said}."]
        keys = f"estimated_{Scorer.of(self.loaded).name}", "estimated_interval"
        fields = {"status": status, "reasons": reasons} | {key: last[key] for key in keys}
        return fields, status != "ok"

    def by_labels(self, losses: np.ndarray, size: int, is_random: bool) -> tuple[Entry, bool]:
        """Judge a batch of `size` items by the `losses` of its labelled ones, in random order.

        A loss is NaN where the labeller could not tell, but at least one is known.
        """
        scorer, summary, numbers = Scorer.of(self.loaded), self.loaded.summary, self._numbers()
        (stated, whose), earlier = self._standard(), self._pooled(numbers)
        allowed, cap, limit = self.tolerance, 1.0, counted(100 * self.tolerance, "point")
        if not summary.classes:
            allowed, cap = self.tolerance * stated.estimate, CAP * stated.high + 1e-300
            limit = f"{self.tolerance:.0%}"
        batches = [*(self._kept(place)["losses"] for place in earlier), losses]
        entries = [*(self.history.entries[place] for place in earlier), numbers]
        tests = [entry["test_number"] for entry in entries]
        capped = [(one / cap).clip(max=1) for one in batches]
        found = judge_harm(capped, size, tests, stated.mapped(1 / cap), allowed / cap)
        harm, count = found.harm, int(np.sum(~np.isnan(losses)))
        excess = float(np.nanmean(losses)) - stated.estimate - allowed
        if harm == "ruled_out" and excess > 0:  # The cap has hidden it.
            harm = "unknown"

        measured = scorer.score_of_sample(losses)
        claimed = getattr(scorer.score(stated), scorer.name)
        value, (low, high) = getattr(measured, scorer.name), measured.interval
        written = wording_of(summary).number
        reasons = [
            f"By {counted(count, 'label')} the {scorer.name} is {written(value)}, where {whose} "
            f"{written(claimed)}. That {FINDINGS[harm]} a loss of more than {limit}."
        ]
        if not is_random:
            reasons.append("This assumes that the labelled items are typical of the batch.")
        wanted = {"more_labels": 0, "more_run_labels": 0}
        if harm == "unknown":
            needs, reason = self._needs(stated, excess, cap * found.doubt, len(losses), size)
            wanted, reasons = wanted | needs, [*reasons, reason]
        status = {"confirmed": "update", "ruled_out": "ok"}.get(harm, self.found.entry["status"])
        is_measured = count >= FEWEST_LABELS
        if harm == "unknown" and is_measured:
            is_worse = excess > 0 and not low <= claimed <= high
            status = "audit" if status != "ok" or is_worse else "ok"
        fields = {"status": status, "reasons": self.found.changes + reasons, "harm": harm} | wanted
        fields |= {"labelled": count, f"measured_{scorer.name}": value} | numbers
        fields |= measured.stated if is_measured else {}
        return fields, harm == "unknown" and bool(self.found.has_moved or excess > 0)

    def _standard(self) -> tuple[Interval, str]:
        """Return the mean loss that a batch is held to, and whose it is.

        Where the run's figure for its target is too vague, the one that is known is the source's.
        """
        summary, stated = self.loaded.summary, Scorer.of(self.loaded).stated_loss
        known = max(stated.low, 1 - summary.source_accuracy)
        if wording_of(summary).is_vague(stated.range) and known < stated.estimate:
            return replace(stated, estimate=known), "the run's own may be as high as"
        return stated, "the run states"

    def _needs(
        self, stated: Interval, excess: float, doubt: float, count: int, size: int
    ) -> tuple[Entry, str]:
        """Return about how many more labels would settle it and for which items, with a sentence.

        The batch's `count` labels put its mean loss `excess` above the limit, give or take `doubt`.
        """
        summary, words = self.loaded.summary, wording_of(self.loaded.summary)
        own = stated.high - stated.estimate if excess > 0 else 0
        audit, span = summary.audit, words.span(summary.estimated_interval)
        asked = audit.labelled + audit.cannot_tell if audit else 0
        left = summary.counts.target - asked - (summary.update.labels if summary.update else 0)
        is_vague = f"The run's own {words.score} may be anywhere from {span}"
        # Once the batch has no items left, the run's are the only ones that can help.
        is_spent = count == size and (doubt < excess or own > doubt / 2)
        if left > 0 and own and (own > doubt or is_spent):
            needed = AUDIT_SIZE - asked
            if summary.measured:
                room = np.sqrt(excess**2 - min(doubt, excess / 2**0.5) ** 2)
                needed = labels_for(own, room, asked, asked + left) - asked
            more = min(max(needed, FEWEST_LABELS), left)
            return {"more_run_labels": more}, (
                f"{is_vague}, so much of the doubt lies there. Label about "
                f"{counted(more, 'more item')} of the run's own target."
            )
        if own >= excess > 0 and (own > doubt or count == size):
            return {}, f"{is_vague}, and it has no more target items to label that could narrow it."
        room = np.sqrt(max(0, excess**2 - own**2))
        total = np.inf if excess > 0 else size
        more = labels_for(doubt, room or doubt / 2, count, total) - count
        more = max(more, min(FEWEST_LABELS, size - count) or FEWEST_LABELS)
        said = f"About {counted(more, 'more label')} should settle it."
        if more > size - count:
            said += (
                f" The batch has {size - count:,} items left, so that takes labels for later "
                "batches like it, which are counted together with these."
            )
        return {"more_labels": more}, said

    def keep(self, losses: np.ndarray, entry: Entry) -> None:
        """Save a batch's losses. The first of a shift also keeps items, to know the shift again."""
        room = SMALL_SAMPLE if self.found.has_moved and not entry["number_in_shift"] else 0
        features, rows = self.found.sample.features[self.loaded.delivered], self.found.sample.rows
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
        loaded, shifts, has_moved = self.loaded, self._shifts(), self.found.has_moved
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

    def _numbers(self) -> Entry:
        """Return the batch's shift, its turn in that, and its test. Its first labels fix them."""
        entries, keys = self.history.entries, ("shift_number", "number_in_shift", "test_number")
        if self.place < len(entries) and entries[self.place]["labelled"]:
            return {key: entries[self.place][key] for key in keys}
        # A test that has confirmed harm is over, which frees its number.
        held = {one.get("test_number") for one in entries if one["harm"] != "confirmed"}
        shift, test = self._shift(), next(number for number in count() if number not in held)
        return dict(zip(keys, (shift, len(self._shifts().get(shift, ())), test), strict=True))

    def _pooled(self, numbers: Entry) -> list[int]:
        """Return the places of the earlier batches whose labels count for this one.

        Labels that have confirmed one harm are spent, and say nothing of the batches after it.
        """
        entries, places = self.history.entries, self._shifts().get(numbers["shift_number"], [])
        latest_first = places[: numbers["number_in_shift"]][1 - POOLED :][::-1]
        return list(takewhile(lambda n: entries[n]["harm"] != "confirmed", latest_first))[::-1]
