"""How far the verdict and the accuracy estimate can be trusted.

Run scoreboard.py, and digits.py if there is time, with the same --out. This adds controls and
deliberately harmful runs, then scores each data set with an estimate fitted on the others.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from suites import BOARDS, header, pairs, parser, row

import acclimate
from acclimate.data.tables import read_predictions
from acclimate.modalities.reading import read
from acclimate.runs.run import Run
from acclimate.selection.estimate import (
    Calibration,
    doubt,
    estimate,
    starting_accuracy,
    warning_signs,
)
from acclimate.selection.outputs import Comparison

INTERVAL_TAIL, CONTROL_ITEMS = 0.05, 700


@dataclass
class Case:
    family: str
    kind: str
    name: str
    summary: dict
    truth: np.ndarray
    labels: dict
    peer_errors: tuple

    def accuracy(self, model):
        return float(np.mean(self.labels[model] == self.truth))

    @property
    def gain(self):
        return self.accuracy("adapted") - self.accuracy("baseline")


def load_case(family, kind, folder, target):
    comparison, truth = Comparison.load(folder / "evidence.safetensors"), target.labels.astype(str)
    labels = {
        model: read_predictions(folder / f"{model}_predictions.csv")["label"].to_numpy(str)
        for model in ("baseline", "adapted")
    }
    # The peers get the calibrated source-only model, which is what they are made for. ATC (Garg
    # et al. 2022) is the share more confident than the source's error quantile.
    held_out, confidence = comparison.held_out, comparison.baseline.probabilities.max(1)
    threshold = np.quantile(held_out.probabilities.max(1), 1 - held_out.accuracy)
    guesses = confidence.mean(), np.mean(confidence >= threshold)
    errors = tuple(abs(guess - np.mean(labels["baseline"] == truth)) for guess in guesses)
    name = f"{folder.parent.name}/{folder.name}"
    return Case(family, kind, name, Run(folder).summary().as_dict(), truth, labels, errors)


def extra_runs(pair, run):
    """Kind, name, source, target and options. Photos go in as the real run's features."""
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
    if pair.source.is_dir():
        encoder = acclimate.load(run)
        source, target = (
            read((encoder.embed(part), part.labels), labelled=True) for part in (source, target)
        )
    generator, classes = np.random.default_rng(0), sorted(set(source.labels))
    order = generator.permutation(len(source))
    halves = [source.select(half[:CONTROL_ITEMS]) for half in np.array_split(order, 2)]
    target = target.select(generator.permutation(len(target))[:CONTROL_ITEMS])
    thinned = np.isin(target.labels, classes[::2]) | (generator.random(len(target)) < 0.1)
    yield "no shift", *halves, {}
    yield "thinned classes", halves[0], target.select(np.flatnonzero(thinned)), {}
    rarest = min(classes, key=lambda name: np.sum(target.labels == name))
    yield "wrong shares", halves[0], target, {"target_shares": {rarest: 0.85}}


def collect(data, out):
    cases, controlled = [], set()
    for board, (suite, _) in (BOARDS | {"digits": ("digits", [])}).items():
        for pair in pairs(data, suite):
            if not Run(run := out / board / pair.name).finished:
                continue
            cases.append(load_case(pair.family, "real", run, read(pair.target, labelled=True)))
            if pair.family not in controlled and suite != "digits":
                controlled.add(pair.family)
                for kind, source, target, options in extra_runs(pair, run):
                    folder = out / f"{pair.family}-extra" / kind.replace(" ", "-")
                    acclimate.adapt(source, target, folder, quiet=True, **options)
                    cases.append(load_case(pair.family, kind, folder, target))
    return cases


def calibrate(cases):
    """Both models of every real run are examples, and every data set weighs the same."""
    examples = [(c, m) for c in cases if c.kind == "real" for m in ("baseline", "adapted")]
    signals = [(case.summary["signals"], model) for case, model in examples]
    families = [case.family for case, _ in examples]
    weights = 1 / np.array([families.count(family) for family in families])
    signs = np.array([warning_signs(*each) for each in signals])
    truth = np.array([case.accuracy(model) for case, model in examples])
    losses = [starting_accuracy(own) for own, _ in signals] - truth
    fitted = Calibration(
        tuple(nnls(signs * weights[:, None] ** 0.5, losses * weights**0.5)[0].round(2).tolist())
    )
    misses = (truth - [estimate(*each, fitted).accuracy for each in signals]) / [
        doubt(*each) + 1e-9 for each in signals
    ]
    tails = [INTERVAL_TAIL, 1 - INTERVAL_TAIL]
    reach = np.quantile(misses, tails, weights=weights, method="inverted_cdf")
    return Calibration(fitted.weights, *np.abs(reach).round(2).tolist())


def score_estimate(case, fitted):
    delivered = case.summary["delivered"]
    guess, truth = estimate(case.summary["signals"], delivered, fitted), case.accuracy(delivered)
    low, high = guess.interval
    figures = [100 * value for value in (case.accuracy("baseline"), case.accuracy("adapted"))]
    interval = f"{100 * guess.accuracy:.0f} ({100 * low:.0f} to {100 * high:.0f})"
    row(case.name, *figures, delivered, case.summary["verdict"], interval)
    return abs(guess.accuracy - truth), *case.peer_errors, low <= truth <= high, high - low


def score_verdicts(cases):
    fitted = {
        family: calibrate([case for case in cases if case.family != family])
        for family in {case.family for case in cases}
    }
    header("Run", "Source only", "Adapted", "Delivered", "Verdict", "Estimate")
    scores = np.array([score_estimate(case, fitted[case.family]) for case in cases])
    header(
        *("Runs", "Count", "Lost over 3", "Worst", "False helped", "Gains of 5 called helped"),
        *("Error", "AC's", "ATC's", "Coverage %", "Width"),
    )
    for kind in dict.fromkeys(case.kind for case in cases):
        index = [n for n, case in enumerate(cases) if case.kind == kind]
        chosen = [cases[n] for n in index]
        kept = np.array([c.gain * (c.summary["delivered"] == "adapted") for c in chosen])
        gains = np.array([case.gain for case in chosen])
        helped = np.array([case.summary["verdict"] == "helped" for case in chosen])
        row(
            *(kind, len(index), np.sum(kept < -0.03), float(100 * kept.min())),
            f"{np.sum(gains[helped] <= 0)} of {helped.sum()}",
            f"{helped[gains >= 0.05].sum()} of {np.sum(gains >= 0.05)}",
            *map(float, 100 * scores[index].mean(0)),
        )
    print(f"\nFitted on every data set: {calibrate(cases)}")


def main():
    arguments = parser(__doc__).parse_args()
    score_verdicts(collect(arguments.data, arguments.out))


if __name__ == "__main__":
    main()
