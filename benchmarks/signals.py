"""Every wild pair of sound or series, beside the peers on the same features.

With --speed N, the cost of one command on N items a domain with an empty cache instead.
"""

import json
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import suites
from suites import accuracy, header, parser, row

LAYOUTS = {"sound": ("audio", ""), "series": ("signals", ".npz")}
RATE = 16_000


def pairs(data, kind):
    name, suffix = LAYOUTS[kind]
    folder = data / "wild" / name
    return {
        "-".join(pair): [folder / entry["set"] / f"{domain}{suffix}" for domain in pair]
        for entry in json.loads((folder / "index.json").read_text())
        for pair in entry["pairs"]
    }


def peers(source, labels, target):
    """Each peer's name and predictions, from features scaled as the source's."""
    import skada
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    def logistic():
        return LogisticRegression(max_iter=300)

    count, rows = len(source), StandardScaler().fit(source).transform(np.vstack([source, target]))
    yield "Logistic", logistic().fit(rows[:count], labels).predict(rows[count:])
    classes, numbers = np.unique(labels, return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    for name, model in (
        ("SKADA CORAL", skada.CORAL(logistic())),
        ("SKADA subspace", skada.SubspaceAlignment(logistic(), n_components=50)),
        ("SKADA transport", skada.OTMapping(logistic())),
    ):
        with warnings.catch_warnings(action="ignore"):
            model.fit(rows, masked, sample_domain=np.where(masked < 0, -2, 1))
            yield name, classes[model.predict(rows[count:])]


def score_pair(source, target, recipe, overrides, with_peers):
    import acclimate
    from acclimate.modalities.reading import read

    began = time.process_time()
    run = acclimate.adapt(source, target, recipe=recipe, overrides=overrides, quiet=True)
    seconds, scores = time.process_time() - began, {}
    known, truth = (read(path, labelled=True) for path in (source, target))
    if with_peers:
        guesses = peers(run.embed(source), known.labels, run.embed(target))
        scores = {name: 100 * np.mean(guess == truth.labels) for name, guess in guesses}
    for name, prefix in (("SourceOnly", "baseline_"), ("Adapted", "adapted_"), ("Delivered", "")):
        scores[name] = accuracy(run.folder / f"{prefix}predictions.csv", truth)
    estimate, verdict = 100 * run.summary["estimated_accuracy"], run.summary["verdict"]
    return scores | {"Estimate": estimate, "CPU seconds": seconds, "Verdict": verdict}


def accuracy_table(chosen, *settings):
    results = []
    for name, paths in chosen.items():
        results.append(score_pair(*paths, *settings))
        if len(results) == 1:
            header("Pair", *results[0])
        row(name, *results[-1].values())
    table = pd.DataFrame(results)
    row("Mean", *table.mean(numeric_only=True), "")
    worst = (table["Delivered"] - table["SourceOnly"]).min()
    print(f"\nOn the worst pair, delivered less reference is {worst:+.1f}.")


def repeat_clips(folder, count, out, rng):
    """One second at 16 kHz each, with fresh noise so that none is cached."""
    import soundfile
    from scipy.signal import resample_poly

    for number, path in enumerate(np.resize(rng.permutation(sorted(folder.glob("*/*"))), count)):
        samples, rate = soundfile.read(path)
        clip, spoken = rng.normal(0, 1e-3, RATE), resample_poly(samples, RATE, rate)[:RATE]
        clip[: len(spoken)] += 0.9 * spoken
        (out / path.parent.name).mkdir(parents=True, exist_ok=True)
        soundfile.write(out / path.parent.name / f"{number}.wav", clip, RATE)


def repeat_series(path, count, out, rng):
    with np.load(path) as arrays:
        chosen = np.arange(count) % len(arrays["labels"])
        series, labels = arrays["series"][chosen], arrays["labels"][chosen]
    noise = rng.normal(0, 0.02 * series.std(), series.shape)
    np.savez(out, series=(series + noise).astype(np.float32), labels=labels)


def speed_table(kind, paths, count, flags):
    repeat, rng = repeat_clips if kind == "sound" else repeat_series, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        copies = [Path(scratch, path.name) for path in paths]
        for path, copy in zip(paths, copies, strict=True):
            repeat(path, count, copy, rng)
        arguments = ("adapt", *copies, "--out", Path(scratch, "run"), *flags)
        _, seconds, memory = suites.acclimate(*arguments, environment={"ACCLIMATE_CACHE": scratch})
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    header("Items in each domain", "Seconds", "CPU seconds", "Peak GB")
    row(count, seconds, usage.ru_utime + usage.ru_stime, f"{memory:.2f}")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("kind", choices=LAYOUTS)
    arguments.add_argument("--pair", action="append", help="SOURCE-TARGET; all by default")
    arguments.add_argument("--recipe", default="auto")
    arguments.add_argument("--backbone", help="in place of auto's choice, such as log-mel")
    arguments.add_argument("--steps", type=int, help="of each stage, for a recipe that trains")
    arguments.add_argument("--no-peers", action="store_true")
    arguments.add_argument("--speed", type=int, metavar="N")
    options = arguments.parse_args()
    known = pairs(options.data, options.kind)
    chosen = {name: known[name] for name in options.pair or known}
    keys = {key: value for key in ("backbone", "steps") if (value := getattr(options, key))}
    if options.speed:
        first = next(iter(chosen.values()))
        speed_table(options.kind, first, options.speed, suites.assignments(**keys))
    else:
        accuracy_table(chosen, options.recipe, keys, not options.no_peers)


if __name__ == "__main__":
    main()
