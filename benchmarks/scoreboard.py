"""Every photo and table pair, beside source-only training and the peers on the same features."""

import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import skada
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier
from suites import accuracy, header, pairs, parser, row, timed_adapt

import acclimate
from acclimate.modalities.reading import read

RESNET = ["--recipe", "frozen", "--backbone", "resnet18.a1_in1k", "--image-size", "128"]
BOARDS = {
    "office-resnet": ("office", RESNET),
    "office": ("office", []),
    "pacs-resnet": ("pacs", RESNET),
    "pacs": ("pacs", []),
    "gas": ("gas", []),
    "surf": ("surf", []),
}


def logistic():
    return LogisticRegression(max_iter=300)


def peers(source, labels, target):
    """Each peer's name, target predictions and seconds, on features standardised by the source."""
    scaler = StandardScaler().fit(source)
    rows = scaler.transform(np.concatenate([source, target]))
    classes, numbers = np.unique(labels, return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    domains = {"sample_domain": np.where(masked < 0, -2, 1)}
    for name, model, extra in (
        ("scikit-learn self-training", SelfTrainingClassifier(logistic()), {}),
        ("SKADA CORAL", skada.CORAL(logistic()), domains),
        ("SKADA subspace", skada.SubspaceAlignment(logistic(), n_components=50), domains),
    ):
        began = time.monotonic()
        with warnings.catch_warnings(action="ignore"):
            guesses = model.fit(rows, masked, **extra).predict(rows[len(source) :])
        yield name, classes[guesses], time.monotonic() - began


def score_pair(pair, options, run, cache):
    seconds, memory = timed_adapt(run, pair.source, pair.target, *options, environment=cache)
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
    scores = {
        "Source only": accuracy(run / "baseline_predictions.csv", target),
        "acclimate": accuracy(run / "predictions.csv", target),
    }
    with patch.dict("os.environ", cache):
        classifier = acclimate.load(run)
        features = classifier.embed(source), classifier.embed(target)
    peer_seconds = []
    for name, guesses, spent in peers(features[0], source.labels, features[1]):
        scores[name] = 100 * float(np.mean(guesses == target.labels))
        peer_seconds.append(f"{spent:.1f}")
    return scores, [classifier.summary["verdict"], round(seconds), memory, ", ".join(peer_seconds)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=BOARDS, default=list(BOARDS))
    arguments = arguments.parse_args()
    for board in arguments.only:
        suite, options = BOARDS[board]
        cache = {"ACCLIMATE_CACHE": str(arguments.out / "cache" / board)}
        results, chosen = [], pairs(arguments.data, suite)
        for pair in chosen:
            scores, notes = score_pair(pair, options, arguments.out / board / pair.name, cache)
            if not results:
                header(board, *scores, "Verdict", "Seconds", "Peak GB", "Peers' seconds")
            results.append(list(scores.values()))
            row(pair.name, *scores.values(), *notes)
        row("**mean**", *map(float, np.mean(results, 0)), "", "", "", "")
        if suite in ("office", "pacs"):
            with tempfile.TemporaryDirectory() as scratch:
                first = chosen[0]
                seconds, _ = timed_adapt(
                    Path(scratch, "run"), first.source, first.target, *options, environment=cache
                )
            print(f"\nThe first pair ran with an empty cache. Again, cached: {seconds:.0f} s.")


if __name__ == "__main__":
    main()
