"""Every wild pair of sound or series, beside the peers on the same features.

With --speed N, the cost of one command on N items a domain with an empty cache instead.
"""

import json
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np
import suites
from saved import save, with_mean
from suites import accuracy, header, is_standard, parser, row

LAYOUTS = {"sound": ("audio", ""), "series": ("signals", ".npz")}
RATE = 16_000
SKADA = {"sound": "Subspace", "series": "CORAL"}
PEERS = (
    "The peers get the run's own features: logistic regression, and the method of SKADA that did "
    "best on average, of CORAL, subspace alignment and optimal transport."
)
SECTIONS = {
    "sound": ("Sound", f"Spoken digits, across speakers, accents and microphones. {PEERS}"),
    "series": (
        "Time series",
        f"Bearings' vibration across loads and sensors, and activities across limbs. {PEERS}",
    ),
}


def write(kind, rows, keep=True):
    columns = ["Pair", "Logistic", SKADA[kind], "Source only", "acclimate"]
    table = with_mean("Accuracy", columns, rows)
    save(kind, *SECTIONS[kind], [table], keep)


def pairs(data, kind):
    name, suffix = LAYOUTS[kind]
    folder = data / "wild" / name
    return {
        "-".join(pair): [folder / entry["set"] / f"{domain}{suffix}" for domain in pair]
        for entry in json.loads((folder / "index.json").read_text())
        for pair in entry["pairs"]
    }


def peers(kind, source, labels, target):
    """Each peer's predictions, from features scaled as the source's."""
    import skada
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    def logistic():
        return LogisticRegression(max_iter=300)

    count, rows = len(source), StandardScaler().fit(source).transform(np.vstack([source, target]))
    yield logistic().fit(rows[:count], labels).predict(rows[count:])
    classes, numbers = np.unique(labels, return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    model = {
        "CORAL": skada.CORAL(logistic()),
        "Subspace": skada.SubspaceAlignment(logistic(), n_components=50),
    }[SKADA[kind]]
    with warnings.catch_warnings(action="ignore"):
        model.fit(rows, masked, sample_domain=np.where(masked < 0, -2, 1))
    yield classes[model.predict(rows[count:])]


def score_pair(kind, source, target, recipe, overrides):
    import acclimate
    from acclimate.modalities.reading import read

    run = acclimate.adapt(source, target, recipe=recipe, overrides=overrides, quiet=True)
    known, truth = (read(path, labelled=True) for path in (source, target))
    guesses = peers(kind, run.embed(source), known.labels, run.embed(target))
    files = (run.folder / f"{prefix}predictions.csv" for prefix in ("baseline_", ""))
    scores = [100 * float(np.mean(guess == truth.labels)) for guess in guesses]
    return scores + [accuracy(file, truth) for file in files]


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
    arguments.add_argument("--kind", choices=LAYOUTS, help="both by default")
    arguments.add_argument("--pair", action="append", help="SOURCE-TARGET; all by default")
    arguments.add_argument("--recipe", default="auto")
    arguments.add_argument("--backbone", help="in place of auto's choice, such as log-mel")
    arguments.add_argument("--steps", type=int, help="of each stage, for a recipe that trains")
    arguments.add_argument("--speed", type=int, metavar="N")
    options = arguments.parse_args()
    kinds = [options.kind] if options.kind else LAYOUTS
    options.kind = None  # Each kind has a result of its own, so choosing one changes none.
    keys = {key: value for key in ("backbone", "steps") if (value := getattr(options, key))}
    for kind in kinds:
        known = pairs(options.data, kind).items()
        chosen = {name: paths for name, paths in known if name in (options.pair or [name])}
        if chosen and options.speed:
            first = next(iter(chosen.values()))
            speed_table(kind, first, options.speed, suites.assignments(**keys))
        elif chosen:
            rows = [
                [name.replace("-", " to "), *score_pair(kind, *paths, options.recipe, keys)]
                for name, paths in chosen.items()
            ]
            write(kind, rows, is_standard(arguments, options))


if __name__ == "__main__":
    main()
