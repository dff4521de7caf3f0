"""The user's metric on the two-class wild tables, unknown classes, and triage on all those runs.

Runs are kept under --out, so a repeated command only scores them again.
"""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
from saved import save
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score
from suites import OFFICE, PRINTED, header, parser, row

import acclimate
from acclimate.data.label_files import OTHER
from acclimate.data.tables import read_predictions
from acclimate.labels.sampling import Plan, audit_plan, random_order
from acclimate.modalities.reading import read
from acclimate.models.tasks import thresholds
from acclimate.models.tasks.metrics import Decision, settled
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

REMOVED = 0.3
INTENTS = ("german", "italian", "turkish", "indonesian")
TRIAGE_AUDITS = 200


@dataclass(frozen=True)
class Scored:
    name: str
    summary: dict
    tables: dict
    truth: np.ndarray
    plan: Plan

    @classmethod
    def of(cls, run, truth):
        tables = {
            role: read_predictions(run.folder / f"{role}_predictions.csv")
            for role in ("baseline", "adapted")
        }
        plan = audit_plan(Run(run.folder), LabelRecord(Run(run.folder)).target)
        return cls(run.folder.name, run.summary, tables, np.asarray(truth, object), plan)

    @property
    def delivered(self):
        return self.tables[self.summary["delivered"]]


def plain_lightgbm(source, target, positive):
    """With its default settings, and text columns as categories."""
    from lightgbm import LGBMClassifier

    rows = pd.concat([source, target], ignore_index=True).drop(columns="label")
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude=["number", "bool"]), "category"))
    rows.columns = [f"x{number}" for number in range(rows.shape[1])]
    model = LGBMClassifier(verbose=-1, n_jobs=1)
    model.fit(rows[: len(source)], source["label"] == positive)
    return model.predict_proba(rows[len(source) :])[:, 1]


def table_runs(data, out):
    """Each run, with LightGBM's scores on its target."""
    folder = data / "wild" / "tables"
    for entry in json.loads((folder / "index.json").read_text()):
        for pair in entry["pairs"] if entry["positive"] else ():
            paths = [folder / entry["set"] / f"{name}.csv" for name in pair]
            name, positive = "-".join([entry["set"], *pair]), entry["positive"]
            run = acclimate.adapt(*paths, out / name, metric="auc", positive=positive, quiet=True)
            source, target = map(pd.read_csv, paths)
            yield Scored.of(run, target["label"]), plain_lightgbm(source, target, positive)


def labels_for(metric, chances, share):
    probabilities = np.column_stack([1 - chances, chances])
    rule = settled(Decision(metric=metric, positive=1), probabilities, np.array([1 - share, share]))
    return rule.choose(probabilities)


def metric_table(runs):
    columns = "Pair", "LightGBM", "Source only", "Delivered", "Gain over LightGBM", "Verdict"
    header(*columns, caption="AUC on tables with two classes, with `--metric auc`")
    results, scored = [], []
    for run, trees in runs:
        summary, positive = run.summary, run.summary["decision"]["positive"]
        truth, own = run.truth == positive, run.delivered[f"p_{positive}"].to_numpy()
        each = trees, run.tables["baseline"][f"p_{positive}"], own
        aucs = [roc_auc_score(truth, one) for one in each]
        cells = [*(f"{auc:.3f}" for auc in aucs), f"{aucs[2] - aucs[0]:+.3f}"]
        row(run.name, *cells, summary["verdict"])
        share = summary["source_shares"][summary["classes"].index(positive)]
        by_labels = [
            function(truth, labels)
            for metric, function in (
                ("f1", f1_score),
                ("balanced-accuracy", balanced_accuracy_score),
            )
            for labels in (own > 0.5, labels_for(metric, own, share))
        ]
        results.append([*aucs, aucs[2] - aucs[0], *by_labels])
        scored.append(run)
    means = [f"{mean:.3f}" for mean in np.mean(results, 0)]
    row("Mean", *means[:4], "")
    columns = "Metric", "At 0.5", "At the metric's threshold", "Change in the worst pair"
    header(*columns, caption="Mean scores of the same probabilities, at two thresholds")
    for title, place in (("F1", 4), ("Balanced accuracy", 6)):
        worst = min(one[place + 1] - one[place] for one in results)
        row(title, *means[place : place + 2], f"{worst:+.3f}")
    return scored


def open_pairs(data, rows):
    """Each pair's group and name, its two domains, and recipe keys."""
    for pair in OFFICE:
        yield (
            "Office",
            "-".join(pair),
            *(read(data / "office" / one, labelled=True) for one in pair),
            {},
        )
    folder = data / "wild" / "text" / "intents_languages"
    for pair in (("english", language) for language in INTENTS):
        frames = [pd.read_csv(folder / f"{one}.csv", dtype=str)[:rows] for one in pair]
        yield (
            "Intents",
            "-".join(pair),
            *(read(one, labelled=True) for one in frames),
            {"max_tokens": 128},
        )


def unknown_table(data, out, rows):
    """The closed-set run has the whole source, and is scored on the same items."""
    header(
        "Pair",
        "AUC of `novelty`",
        "Accuracy, trained on all classes",
        "Accuracy with `--unknown`",
        "True unknown share",
        "Estimated share",
        "Recall of unknown items",
        caption="Classes that the source lacks, in percent",
    )
    results, closed_runs = [], []
    for seed, (group, name, source, target, keys) in enumerate(open_pairs(data, rows), 10):
        classes, truth = np.unique(source.labels), target.labels
        removed = np.random.default_rng(seed).permutation(classes)[: round(REMOVED * len(classes))]
        fewer = source.select(np.flatnonzero(~np.isin(source.labels, removed)))
        closed = acclimate.adapt(source, target, out / name, overrides=keys, quiet=True)
        opened = acclimate.adapt(
            fewer, target, out / f"{name}-open", unknown=True, overrides=keys, quiet=True
        )
        closed_runs.append(Scored.of(closed, truth))
        said, unknown = Scored.of(opened, truth).delivered, np.isin(truth, removed)
        accuracies = [
            np.mean((table["label"] == truth)[~unknown])
            for table in (closed_runs[-1].delivered, said)
        ]
        shares = unknown.mean(), opened.summary["unknown_share"]
        recall = np.mean(said["label"][unknown] == OTHER)
        values = 100 * np.array(
            [roc_auc_score(unknown, said["novelty"]), *accuracies, *shares, recall]
        )
        results.append([group, *values])
        row(name, *values)
    for group, means in pd.DataFrame(results).groupby(0, sort=False).mean().iterrows():
        row(f"{group}, mean", *means)
    return closed_runs


def triage_trials(run, size, max_error):
    """Whether each audit's bound held, and the share accepted. Size 0 is the estimate."""
    confidence, parts = run.delivered["confidence"].to_numpy(), run.plan.strata
    wrong = (run.delivered["label"] != run.truth).to_numpy()
    chances = thresholds.error_chances(confidence, run.summary["estimated_accuracy"])
    for seed in range(TRIAGE_AUDITS if size else 1):
        if size:
            drawn = random_order(run.plan.weights, parts, np.random.default_rng(seed))[:size]
            sample = thresholds.Sample(parts, drawn, wrong[drawn])
            threshold = thresholds.bounded_threshold(confidence, chances, sample, max_error)
        else:
            threshold = thresholds.estimated_threshold(confidence, chances, max_error)
        accepted = confidence >= (np.inf if threshold is None else threshold)
        yield wrong[accepted].sum() <= max_error * accepted.sum(), accepted.mean()


def triage_table(groups):
    columns = (
        "Runs",
        "`--max-error`",
        "Labels",
        "Within the limit, %",
        "The same in the worst pair, %",
        "Accepted, %",
    )
    header(*columns, "The most that could be accepted, %", caption="Triage")
    for group, runs in groups.items():
        for max_error, size in ((0.05, 0), (0.05, 200)):
            trials = [np.mean(list(triage_trials(run, size, max_error)), 0) for run in runs]
            held, accepted = 100 * np.transpose(trials)
            best = 100 * np.mean([most_acceptable(run, max_error) for run in runs])
            row(group, str(max_error), size, held.mean(), held.min(), accepted.mean(), best)


def most_acceptable(run, max_error):
    """With every label known."""
    confidence = run.delivered["confidence"].to_numpy()
    wrong = (run.delivered["label"] != run.truth).to_numpy()
    threshold = thresholds.estimated_threshold(confidence, wrong, max_error)
    return 0 if threshold is None else np.mean(confidence >= threshold)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=("tables", "unknown"))
    arguments.add_argument("--rows", type=int, default=400, help="texts in each domain")
    options, groups = arguments.parse_args(), {}
    out = options.out / "decisions"
    if options.only != "unknown":
        groups["Tables"] = metric_table(table_runs(options.data, out))
    if options.only != "tables":
        groups["Office and intents"] = unknown_table(options.data, out, options.rows)
    triage_table(groups)
    save("decisions", PRINTED, not options.only)


if __name__ == "__main__":
    main()
