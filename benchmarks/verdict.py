"""How far the verdict and the accuracy estimate can be trusted.

Run scoreboard and stoc first, with the same --out. This adds controls and
deliberately harmful runs, then scores each data set with an estimate fitted on the others.
"""

from dataclasses import dataclass

import numpy as np
from saved import Table, save
from scipy.optimize import nnls
from stoc import SAMPLED, domain
from suites import ENCODED, TABLES, pairs, parser, skip_pictures

import acclimate
from acclimate.data.tables import read_predictions
from acclimate.modalities.reading import read
from acclimate.selection.verdict import (
    Calibration,
    Comparison,
    doubt,
    estimate,
    starting_accuracy,
    warning_signs,
)
from acclimate.store.run import Run

INTERVAL_TAIL, CONTROL_ITEMS = 0.05, 700
METHOD = (
    "The runs on tables, pictures, sound and series, and three controls for each set of tables, on "
    f"up to {CONTROL_ITEMS} items a domain: two halves of the source; a target with every other "
    "class cut to a tenth; and a stated share of 85% for its rarest class. Each data set is scored "
    "with the estimate's constants fitted on the others. A `helped` is false if the adapted model "
    "is no better. Errors are those of the estimated accuracy. The peers, average confidence (AC) "
    "and average thresholded confidence (ATC), estimate the source-only model's."
)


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


def extra_runs(pair):
    """Kind, name, source, target and options."""
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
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
    for suite in (*TABLES, *ENCODED):
        for pair in pairs(data, suite):
            if not Run(run := out / suite / pair.name).finished:
                continue
            target = domain(pair.target, SAMPLED.get(suite))
            cases.append(load_case(pair.family, "real", run, target))
            if pair.family not in controlled and suite in TABLES:
                controlled.add(pair.family)
                for kind, source, target, options in extra_runs(pair):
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
    return abs(guess.accuracy - truth), *case.peer_errors, low <= truth <= high, high - low


def score_verdicts(cases):
    fitted = {
        family: calibrate([case for case in cases if case.family != family])
        for family in {case.family for case in cases}
    }
    scores, rows = np.array([score_estimate(case, fitted[case.family]) for case in cases]), []
    for kind in dict.fromkeys(case.kind for case in cases):
        index = [n for n, case in enumerate(cases) if case.kind == kind]
        chosen = [cases[n] for n in index]
        kept = np.array([c.gain * (c.summary["delivered"] == "adapted") for c in chosen])
        gains = np.array([case.gain for case in chosen])
        helped = np.array([case.summary["verdict"] == "helped" for case in chosen])
        rows.append(
            [
                *(kind, len(index), int(np.sum(kept < -0.03)), float(100 * kept.min())),
                f"{np.sum(gains[helped] <= 0)} of {helped.sum()}",
                f"{helped[gains >= 0.05].sum()} of {np.sum(gains >= 0.05)}",
                *map(float, 100 * scores[index].mean(0)),
            ]
        )
    print(f"Fitted on every data set: {calibrate(cases)}")
    columns = ["Runs", "Count", "Lost over 3", "Worst", "False helped", "Gains of 5 called helped"]
    return Table("", [*columns, "Error", "AC's", "ATC's", "Coverage, %", "Width"], rows)


def main():
    arguments = parser(__doc__).parse_args()
    skip_pictures()
    table = score_verdicts(collect(arguments.data, arguments.out))
    save("verdict", "The verdict and the estimate", METHOD, [table])


if __name__ == "__main__":
    main()
