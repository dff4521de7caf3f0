"""Cutting continuous recordings into windows, each of which is one series."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.numbers import read_numbers
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.series.reading import (
    MOST_STEPS,
    MOST_VALUES,
    TimedItems,
    content_of,
    length_of,
)
from acclimate.runtime.progress import say, warn
from acclimate.runtime.wording import counted


@dataclass(frozen=True)
class Stretch:
    """A recording, or its part between two pauses."""

    recording: str
    group: str
    """The recording itself, unless the user names a larger one."""
    values: np.ndarray
    """(channels, steps)."""
    labels: np.ndarray | None
    """One for each step, empty where there is none."""
    start: int = 0
    """In steps from the recording's beginning."""


def _sums(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    before = np.append(0, values.cumsum())
    return np.asarray(before[starts + length] - before[starts])


def _commonest(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """For each window, the label on over half of its steps, or none."""
    codes, names = pd.factorize(labels)
    found = np.full(len(starts), "", object)
    for code, name in enumerate(names):
        found[2 * _sums(codes == code, starts, length) > length] = name
    return found


def _mean(labels: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """For each window that has numbers on over half of its steps, their mean as text."""
    values = read_numbers(pd.Series(labels, dtype=object)).values
    counts = _sums(~np.isnan(values), starts, length)
    means = _sums(np.nan_to_num(values), starts, length) / counts.clip(1)
    return np.where(2 * counts > length, np.char.mod("%.10g", means), "").astype(object)


def _starts(stretch: Stretch, window: int, step: int, is_whole: bool) -> np.ndarray:
    """A recording that is shorter than a window is one series, so that none goes missing."""
    steps = stretch.values.shape[1]
    return np.arange(0, max(steps - window + 1, is_whole), step)


def cut(
    stretches: Iterable[Stretch],
    reading: Reading,
    name: str,
    kind: str,
    channels: tuple[str, ...] = (),
    interval: float | None = None,
) -> TimedItems:
    """A window's id is its recording's and its first step, as in walk3:128."""
    window = reading.window or 0
    if window > MOST_STEPS:
        raise AcclimateError(f"--window is over the limit of {MOST_STEPS:,} steps.")
    stretches = list(stretches)
    longest = {one.recording: one for one in sorted(stretches, key=lambda one: one.values.size)}
    starts = [
        _starts(one, window, reading.step or window, longest[one.recording] is one)
        for one in stretches
    ]
    total = sum(map(len, starts))
    if total * window * len(stretches[0].values) > MOST_VALUES:
        raise AcclimateError(
            f"The windows of {name} are over the limit of {MOST_VALUES:,} values. Raise --step."
        )
    ids, groups, content, labels = [], [], [], []
    for stretch, firsts in zip(stretches, starts, strict=True):
        if stretch.labels is not None:
            summary = _mean if reading.task == "regression" else _commonest
            found = summary(stretch.labels, firsts, min(window, len(stretch.labels)))
            firsts = firsts[found != ""]
            labels += list(found[found != ""])
        ids += [f"{stretch.recording}:{stretch.start + first}" for first in firsts]
        groups += [stretch.group] * len(firsts)
        content += [stretch.values[:, first : first + window] for first in firsts]
    _report(name, len(longest), total, len(ids))
    return TimedItems(
        name,
        np.array(ids, object),
        np.fromiter(content, object, len(content)),
        None if stretches[0].labels is None else np.array(labels, object),
        kind=kind,
        groups=np.array(groups, object),
        channels=channels,
        interval=interval,
    )


def of_series(items: Items, reading: Reading) -> TimedItems:
    """Each item is a recording, and its label is that of all its windows."""
    stretches = []
    for position, series in enumerate(content_of(items)):
        steps = max(1, length_of(series))
        labels = None if items.labels is None else np.repeat(items.labels[[position]], steps)
        name = str(items.ids[position])
        group = name if items.groups is None else items.groups[position]
        stretches.append(Stretch(name, group, series[:, :steps], labels))
    return cut(stretches, reading, items.name, items.kind, getattr(items, "channels", ()))


def _report(name: str, recordings: int, windows: int, kept: int) -> None:
    say(f"Cut {counted(recordings, 'recording')} in {name} into {counted(windows, 'window')}.")
    unlabelled = "no one label is on over half of their steps"
    if not kept:
        raise AcclimateError(
            f"The windows of {name} cannot be used: {unlabelled}. Shorten --window, label "
            "every row, or for a number pass --task regression."
        )
    if kept < windows:
        warn(f"Leaving out {windows - kept:,} of the windows of {name}: {unlabelled}.")
