"""How often a fault put into real tables and series is named, and a natural shift is called one.

Each fault is put into half of a pair's target. `monitor` knows the source and the other half;
`check` and `adapt` know only the source, so there the fault comes on top of a natural shift.
"""

import json
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
import saved
from suites import pairs, parser

from acclimate.data.faults import data_faults
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of, read, read_dataset, sampled_columns

KINDS = ("emptied", "stuck", "respelled", "rescaled", "swapped")
FACTORS = (1000, 0.001, 100, 0.01, 10, 0.1, 9.81, 1 / 9.81, 60, 2.54, 2.205, 1 / 3.281)
DRAWS = 3
BATCH, WINDOW, SMALL_BATCHES = 1000, 200, (50, 200)


def domains(data, folder, suffix):
    for entry in json.loads((data / "wild" / folder / "index.json").read_text()):
        for names in entry["pairs"]:
            yield (
                entry["set"],
                *(data / "wild" / folder / entry["set"] / f"{n}{suffix}" for n in names),
            )


def loaded(path):
    if path.suffix == ".npz":
        return np.load(path)["series"]
    return pd.read_csv(path).drop(columns=["label", "site"], errors="ignore")


def varies(cells):
    """A fault in a column that is nearly always empty, or one value, changes next to nothing."""
    return cells.value_counts(dropna=False, normalize=True).max() <= 0.9 and cells.nunique() > 1


def respelt(cells, generator):
    codes = {value: number for number, value in enumerate(cells.dropna().unique())}
    ways = (lambda v: f"x_{v}", lambda v: f"{v} (v2)", lambda v: f"c{codes[v]}")
    return cells.map(ways[generator.integers(len(ways))], na_action="ignore")


def broken_table(frame, kind, generator):
    """The table with a fault, and the names of the faulty columns; None if it can have none."""
    usable = [name for name, cells in frame.items() if varies(cells)]
    numbers = [name for name in usable if frame[name].dtype.kind in "if"]
    words = [name for name in usable if name not in numbers]
    among = {"respelled": words, "rescaled": numbers, "swapped": numbers}.get(kind, usable)
    if len(among) < (count := 2 if kind == "swapped" else 1):
        return None
    names = list(generator.choice(among, count, replace=False))
    cells = frame[names[0]]
    if kind == "swapped":
        return frame.assign(**{names[0]: frame[names[1]], names[1]: cells}), names
    changed = {
        "emptied": lambda: np.nan,
        "stuck": lambda: generator.choice(cells.dropna()),
        "respelled": lambda: respelt(cells, generator),
        "rescaled": lambda: cells * generator.choice(FACTORS),
    }[kind]()
    return frame.assign(**{names[0]: changed}), names


def broken_series(series, kind, generator):
    series, channels = series.copy(), generator.permutation(series.shape[1])
    if kind == "respelled" or (len(channels) == 1 and kind in ("emptied", "swapped")):
        return None  # Series with no values at all are refused.
    channels = channels[: 2 if kind == "swapped" else 1]
    if kind == "swapped":
        series[:, channels] = series[:, channels[::-1]]
    elif kind == "rescaled":
        channels = np.arange(series.shape[1]) if generator.integers(2) else channels
        series[:, channels] *= generator.choice(FACTORS)
    elif kind == "stuck":
        series[:, channels] = series[:, channels, :1] if generator.integers(2) else 0
    else:
        series[:, channels] = np.nan
    return series, [f"channel {place}" for place in channels]


def describer(source):
    """Gives any data's columns, in the format that a run on `source` would have."""
    dataset = read_dataset((source, np.resize(["a", "b"], len(source))), None)
    layout = modality_of(dataset.kind).planner.layout(Choices(), dataset)
    return lambda given: sampled_columns([read(given, labelled=False, like=dataset.kind)], layout)


def halves(target, generator):
    order = generator.permutation(len(target))
    return [target.take(np.sort(part), axis=0) for part in np.array_split(order, 2)]


def injected(cases, seed):
    """For each way of knowing, kind and data set: whether each fault was named rightly."""
    named, generator = defaultdict(list), np.random.default_rng(seed)
    for family, *paths in cases:
        source, target = map(loaded, paths)
        columns = describer(source)
        own, batch = halves(target, generator)
        known = {"monitor": [columns(source), columns(own)]}
        known["check"] = known["monitor"][:1]
        batch = batch.take(np.sort(generator.permutation(len(batch))[:BATCH]), axis=0)
        breaking = broken_table if isinstance(batch, pd.DataFrame) else broken_series
        for kind in KINDS * DRAWS:
            if fault := breaking(batch, kind, generator):
                faulty, names = columns(fault[0]), fault[1]
                for way, domains in known.items():
                    found = {one.column: one.kind for one in data_faults(faulty, *domains)}
                    named[way, kind, family].append(all(found.get(n) == kind for n in names))
    return named


def natural(cases):
    """The faults found in sound data, by the way in which that data was made."""
    found = defaultdict(dict)
    for family, *paths in cases:
        source, target = map(loaded, paths)
        columns, name = describer(source), f"{family}: {paths[0].stem} to {paths[1].stem}"
        known, middle = [columns(source), columns(target)], len(target) // 2
        found["A target, against its source"][name] = data_faults(known[1], known[0])
        found["A target's later half, after its earlier one"][name] = data_faults(
            columns(target[middle:]), known[0], columns(target[:middle])
        )
        for start in range(0, len(target) - WINDOW + 1, max(WINDOW, len(target) // 4)):
            window = columns(target[start : start + WINDOW])
            kind = f"{WINDOW} consecutive items of the target"
            found[kind][f"{name}, from row {start}"] = data_faults(window, *known)
        others = {path for own, *pair in cases if own == family for path in pair}
        for path in sorted(other for other in others - {*paths} if other.parent == paths[0].parent):
            later, title = loaded(path), f"{name}, then {path.stem}"
            found["Another domain, as a later batch"][title] = data_faults(columns(later), *known)
            for size in SMALL_BATCHES:
                some = later.take(np.random.default_rng(size).permutation(len(later))[:size], 0)
                kind = f"{size} random items of another domain"
                found[kind][title] = data_faults(columns(some), *known)
    return found


def share(outcomes):
    return f"{np.mean(outcomes):.0%} of {len(outcomes)}"


def recall_table(named):
    def cells(kinds):
        for way in ("monitor", "check"):
            by_set = defaultdict(list)
            for (own_way, kind, family), outcomes in named.items():
                if own_way == way and kind in kinds:
                    by_set[family] += outcomes
            worst = min(by_set, key=lambda family: np.mean(by_set[family]))
            yield share(np.concatenate(list(by_set.values())))
            yield f"{worst}, {np.mean(by_set[worst]):.0%}"

    rows = [[kind, *cells([kind])] for kind in KINDS] + [["all", *cells(KINDS)]]
    headers = ["Fault", "monitor", "Worst data set", "check and adapt", "Worst data set"]
    return saved.Table("Faults named with the right kind and columns", headers, rows)


def alarm_table(groups):
    rows = []
    for title, found in groups.items():
        called = [
            f"{name} ({faults[0].column} {faults[0].kind})"
            for name, faults in found.items()
            if faults
        ]
        rows.append([title, share([bool(f) for f in found.values()]), "; ".join(called)])
    return saved.Table(
        "Natural shifts that were mistaken for a fault", ["The data", "False alarms", "Which"], rows
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seed", type=int, default=0)
    arguments = arguments.parse_args()
    warnings.simplefilter("ignore")
    data = arguments.data
    wild = [*domains(data, "tables", ".csv"), *domains(data, "signals", ".npz")]
    others = [*domains(data, "sites", ".csv"), *domains(data, "regression", ".csv")]
    others += [(pair.family, pair.source, pair.target) for pair in pairs(data, "gas")]
    tables = [recall_table(injected(wild, arguments.seed)), alarm_table(natural([*wild, *others]))]
    saved.save("data_faults", tables)


if __name__ == "__main__":
    main()
