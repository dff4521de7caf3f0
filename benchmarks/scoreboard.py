"""Every table and photo pair, beside the source-only model and untuned peers."""

import json
import warnings

import lightgbm
import numpy as np
import pandas as pd
import skada
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from suites import BOARDS, accuracy, header, pairs, parser, row, timed_adapt

import acclimate
from acclimate.modalities.reading import read

COLUMNS = ("Source only", "acclimate", "LightGBM", "Logistic", "CORAL", "Subspace")


def logistic():
    return LogisticRegression(max_iter=300)


def peer_frames(pair, run):
    """Tables as pandas reads them, and anything else as the run's own features."""
    if pair.source.suffix == ".csv":
        frames = [pd.read_csv(path).drop(columns="label") for path in (pair.source, pair.target)]
    else:
        frames = [pd.DataFrame(acclimate.load(run).embed(p)) for p in (pair.source, pair.target)]
    both = pd.concat(frames, ignore_index=True).rename(columns=str)
    words = both.select_dtypes(exclude="number").columns
    both[words] = both[words].astype("str").astype("category")
    return both[: len(frames[0])], both[len(frames[0]) :]


def peers(source, labels, target, trees):
    """Each peer's name and target predictions."""
    if trees:
        model = lightgbm.LGBMClassifier(n_jobs=1, verbosity=-1).fit(source, labels)
        yield "LightGBM", model.predict(target)
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=100),
    ).fit(source)
    rows = encoder.transform(pd.concat([source, target]))
    known, unknown = np.split(rows, [len(source)])
    yield "Logistic", logistic().fit(known, labels).predict(unknown)
    classes, numbers = np.unique(labels, return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    for name, model in (
        ("CORAL", skada.CORAL(logistic())),
        ("Subspace", skada.SubspaceAlignment(logistic(), n_components=min(50, rows.shape[1]))),
    ):
        model.fit(rows, masked, sample_domain=np.where(masked < 0, -2, 1))
        yield name, classes[model.predict(unknown)]


def score_pair(pair, options, run):
    seconds, memory, cpu_seconds = timed_adapt(run, pair.source, pair.target, *options)
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
    kept = run.with_name(f"{run.name}.peers.json")
    if not kept.exists():
        rows = peer_frames(pair, run)
        with warnings.catch_warnings(action="ignore"):
            found = peers(rows[0], source.labels, rows[1], trees=pair.source.suffix == ".csv")
            kept.write_text(json.dumps({n: 100 * np.mean(p == target.labels) for n, p in found}))
    scores = json.loads(kept.read_text()) | {
        "Source only": accuracy(run / "baseline_predictions.csv", target),
        "acclimate": accuracy(run / "predictions.csv", target),
    }
    verdict = json.loads((run / "summary.json").read_text())["verdict"]
    return [scores.get(name, np.nan) for name in COLUMNS], [verdict, seconds, cpu_seconds, memory]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=BOARDS, default=list(BOARDS))
    arguments = arguments.parse_args()
    every_gain = []
    for board in arguments.only:
        (suite, options), results = BOARDS[board], []
        header(board, *COLUMNS, "Verdict", "Seconds", "CPU seconds", "Peak GB")
        for pair in pairs(arguments.data, suite):
            scores, notes = score_pair(pair, options, arguments.out / board / pair.name)
            results.append(scores)
            row(pair.name, *scores, *notes)
        gains = [scores[1] - scores[0] for scores in results]
        row("**mean**", *map(float, np.mean(results, 0)), f"worst {min(gains):+.1f}", "", "", "")
        every_gain += gains
    safe = sum(gain >= -3 for gain in every_gain)
    print(f"\nWithin 3 points: {safe} of {len(every_gain)}. Worst: {min(every_gain):+.1f}.")


if __name__ == "__main__":
    main()
