"""How far the verdict, the accuracy estimate and the audit can be trusted.

Run digits.py and scoreboard.py first, with the same --out. This adds no-shift controls and
deliberately harmful runs, then scores each suite with constants fitted on the other suites.
"""

import os
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import least_squares
from suites import header, pairs, parser, row

import acclimate
from acclimate.data.tables import read_predictions
from acclimate.modalities.reading import read
from acclimate.storage.run import Run
from acclimate.verdict import audit
from acclimate.verdict.estimate import Calibration, shortfalls
from acclimate.verdict.evidence import Evidence
from acclimate.verdict.judge import Rule
from acclimate.verdict.signals import measure

SUITES = ("digits", "office", "pacs", "gas", "surf")
RULES = [Rule(*values) for values in product((0.85, 0.8, 0.75), (0.16, 0.08, 0.04), (0.025, 0.05))]
AUDITS, AUDIT_SIZE, INTERVAL_TAIL = 1000, 50, 0.05


@dataclass
class Case:
    suite: str
    kind: str
    name: str
    signals: dict
    shares_stated: bool
    truth: np.ndarray
    labels: dict
    atc: float

    def accuracy(self, model):
        return float(np.mean(self.labels[model] == self.truth))

    @property
    def gain(self):
        return self.accuracy("adapted") - self.accuracy("baseline")


def load_case(suite, kind, folder, target):
    evidence = Evidence.load(folder / "evidence.safetensors")
    labels = {
        model: read_predictions(folder / f"{model}_predictions.csv")["label"].to_numpy(str)
        for model in ("baseline", "adapted")
    }
    # ATC (Garg et al. 2022): the share more confident than the source's error quantile.
    error = np.mean(evidence.held_out.argmax(1) != evidence.held_out_labels)
    threshold = np.quantile(evidence.held_out.max(1), error)
    atc = float(np.mean(evidence.adapted.probabilities.max(1) >= threshold))
    stated = evidence.stated_shares is not None
    name = f"{folder.parent.name}/{folder.name}"
    return Case(
        suite, kind, name, measure(evidence), stated, target.labels.astype(str), labels, atc
    )


def extra_runs(pair, run):
    """Kind, name, source, target and options. Photos go in as the real run's features."""
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
    if pair.suite in ("office", "pacs"):
        encoder = acclimate.load(run)
        source, target = (
            read((encoder.embed(part), part.labels), labelled=True) for part in (source, target)
        )
    order = np.random.default_rng(0).permutation(len(source))
    halves = [source.select(half[:1500]) for half in np.array_split(order, 2)]
    target = target.select(np.random.default_rng(0).permutation(len(target))[:1500])
    classes = sorted(set(source.labels))
    few = target.select(np.flatnonzero(np.isin(target.labels, classes[:3])))
    short = {"overrides": {"steps": 150}} if pair.suite == "digits" else {}
    reckless = {"steps": 140, "threshold": 0, "unlabelled_weight": 10, "pool": "target"}
    yield "control", "no-shift", *halves, short
    yield "harmful", "reckless", source, target, {"recipe": "st", "overrides": reckless}
    if pair.suite != "digits":
        yield "control", "three-classes", source, few, {}
        yield "harmful", "wrong-shares", source, target, {"target_shares": {classes[-1]: 0.7}}
        yield (
            "harmful",
            "forced-balance",
            source,
            few,
            {"target_shares": {classes[0]: 1 / len(classes)}},
        )


def collect(data, out):
    cases = []
    for suite in SUITES:
        os.environ["ACCLIMATE_CACHE"] = str(out / "cache" / suite)
        for pair, board in product(pairs(data, suite), (suite, f"{suite}-resnet")):
            if Run(out / board / pair.name).finished:
                kind = "real" if board == suite else "real, ResNet-18"
                cases.append(
                    load_case(
                        suite, kind, out / board / pair.name, read(pair.target, labelled=True)
                    )
                )
        first = pairs(data, suite)[0]
        for kind, name, source, target, options in extra_runs(first, out / suite / first.name):
            folder = out / f"{suite}-extra" / name
            acclimate.adapt(source, target, folder, quiet=True, **options)
            cases.append(load_case(suite, kind, folder, target))
    return cases


def calibrate(cases):
    """Both models of every run are examples. Adapted ones, which users get, weigh double."""
    examples = [(case, model) for case in cases for model in ("baseline", "adapted", "adapted")]
    logs = np.array([shortfalls(case.signals, model) for case, model in examples])
    truth = np.array([case.accuracy(model) for case, model in examples])
    fitted = least_squares(
        lambda p: np.exp(logs @ p) - truth,
        [0.5] * logs.shape[1],
        bounds=(0, 3),
        loss="soft_l1",
        f_scale=0.03,
    )
    estimates = np.exp(logs @ fitted.x)
    misses = (truth - estimates) / [Calibration.scale(estimate) for estimate in estimates]
    below, above = np.abs(np.quantile(misses, [INTERVAL_TAIL, 1 - INTERVAL_TAIL])).round(2).tolist()
    return Calibration(tuple(fitted.x.round(2).tolist()), below, above)


def mistakes_and_hits(words, cases):
    helped = [case for word, case in zip(words, cases, strict=True) if word == "helped"]
    return sum(case.gain < -0.02 for case in helped), sum(case.gain > 0.05 for case in helped)


def choose_rule(cases):
    """Of the rules with the fewest false calls, the first that finds the most real gains."""

    def merit(rule):
        mistakes, hits = mistakes_and_hits(
            [rule.decide(c.signals, c.shares_stated)[0] for c in cases], cases
        )
        return -mistakes, hits

    return max(RULES, key=merit)


def score_verdicts(cases):
    others = {suite: [case for case in cases if case.suite != suite] for suite in SUITES}
    fitted = {suite: (choose_rule(rest), calibrate(rest)) for suite, rest in others.items()}
    words, scores = [], []
    header("Run", "Kind", "Source only", "Adapted", "Verdict", "Estimate", "Interval", "ATC")
    for case in cases:
        rule, calibration = fitted[case.suite]
        words.append(rule.decide(case.signals, case.shares_stated)[0])
        estimate, truth = (
            calibration.estimate(case.signals, "adapted", len(case.truth)),
            case.accuracy("adapted"),
        )
        low, high = estimate.interval
        scores.append(
            (
                abs(estimate.accuracy - truth),
                abs(case.atc - truth),
                low <= truth <= high,
                high - low,
            )
        )
        figures = 100 * case.accuracy("baseline"), 100 * truth, words[-1], 100 * estimate.accuracy
        row(case.name, case.kind, *figures, f"{100 * low:.0f} to {100 * high:.0f}", 100 * case.atc)
    header(
        "Runs",
        "Count",
        "Helped, but lost over 2",
        "Gains over 5 called helped",
        "Losses over 5 called hurt",
        "Error",
        "ATC's error",
        "Coverage %",
        "Width",
    )
    for kind in (*dict.fromkeys(case.kind for case in cases), "all"):
        index = [n for n, case in enumerate(cases) if kind in (case.kind, "all")]
        chosen, called = [cases[n] for n in index], [words[n] for n in index]
        mistakes, hits = mistakes_and_hits(called, chosen)
        losses = [
            word == "hurt" for word, case in zip(called, chosen, strict=True) if case.gain < -0.05
        ]
        found = (
            f"{hits} of {sum(case.gain > 0.05 for case in chosen)}",
            f"{sum(losses)} of {len(losses)}",
        )
        row(kind, len(index), mistakes, *found, *map(float, 100 * np.array(scores)[index].mean(0)))
    print(f"\nFitted on every suite: {choose_rule(cases)}, {calibrate(cases)}")


def simulate_audits(case):
    """Coverage of the gain and the accuracy, and the gain interval's width, stratified and not."""
    generator, total = np.random.default_rng(0), len(case.truth)
    truth, baseline, adapted = np.unique([case.truth, *case.labels.values()], return_inverse=True)[
        1
    ].reshape(3, -1)
    differences, results = (adapted == truth).astype(int) - (baseline == truth), []
    for _ in range(AUDITS):
        positions = audit.draw(baseline != adapted, AUDIT_SIZE, generator)
        gain, accuracy = audit.intervals(baseline, adapted, adapted, positions, truth[positions])
        uniform = audit.gain_interval(
            generator.choice(differences, AUDIT_SIZE, replace=False), total, total
        )
        covered = [
            i.low - 1e-9 <= real <= i.high + 1e-9
            for i, real in ((gain, case.gain), (accuracy, case.accuracy("adapted")))
        ]
        results.append([*covered, gain.high - gain.low, uniform.high - uniform.low])
    return [float(value) for value in 100 * np.mean(results, 0)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--no-audits", action="store_true", help="skip the simulated audits")
    arguments = arguments.parse_args()
    cases = collect(arguments.data, arguments.out)
    score_verdicts(cases)
    if arguments.no_audits:
        return
    header("Audited run", "Gain covered %", "Accuracy covered %", "Gain width", "Uniform sample's")
    for case in cases:
        if case.kind == "real":
            row(case.name, *simulate_audits(case))


if __name__ == "__main__":
    main()
