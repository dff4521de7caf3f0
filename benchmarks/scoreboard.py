"""The default on every pair of tables, beside the source-only model and untuned peers."""

import warnings
from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import skada
from saved import Table, save
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from suites import TABLES, accuracy, is_standard, kept, pairs, parser, skip_pictures

import acclimate
from acclimate.labels.sampling import audit_plan
from acclimate.modalities.reading import read
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

COLUMNS = ["Source only", "LightGBM", "Logistic", "CORAL", "Subspace", "acclimate"]
TITLES = {
    "business": "Business tables",
    "sensor": "Sensor tables",
    "gas": "Gas sensor drift",
    "surf": "Office as SURF features",
}
METHOD = (
    "`adapt` with no options, scored on the target itself. The peers are untuned: LightGBM with "
    "its defaults, logistic regression on standardised and one-hot columns, and SKADA's CORAL and "
    "subspace alignment (50 components) around that. Regret is the best candidate's accuracy less "
    "the delivered one's, among all the ways to adapt, whether or not they were tried."
)

logistic = partial(LogisticRegression, max_iter=300)


def on_features(source, labels, target):
    """Each linear peer's name and predictions."""
    rows = StandardScaler().fit(source).transform(np.vstack([source, target]))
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


def with_categories(source, target):
    both = pd.concat([source, target], ignore_index=True).drop(columns="label")
    words = both.select_dtypes(exclude="number").columns
    both[words] = both[words].astype("str").astype("category")
    return both[: len(source)], both[len(source) :]


def boosted(source, labels, target):
    return lightgbm.LGBMClassifier(n_jobs=1, verbosity=-1).fit(source, labels).predict(target)


def peers(pair, labels):
    if pair.source.suffix == ".npz":
        source, target = (np.load(path)["features"] for path in (pair.source, pair.target))
        return dict(on_features(source, labels, target))
    source, target = with_categories(*map(pd.read_csv, (pair.source, pair.target)))
    encoder = make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=100),
    ).fit(source)
    linear = on_features(encoder.transform(source), labels, encoder.transform(target))
    return {"LightGBM": boosted(source, labels, target), **dict(linear)}


def measure(pair, folder):
    summary = acclimate.adapt(pair.source, pair.target, folder, quiet=True).summary
    source, target = (read(path, labelled=True) for path in (pair.source, pair.target))
    plan = audit_plan(run := Run(folder), LabelRecord(run).target)
    best = max(100 * np.mean(own == target.labels) for own in plan.predicted().values())
    own = accuracy(folder / "predictions.csv", target)
    return {
        name: 100 * np.mean(p == target.labels) for name, p in peers(pair, source.labels).items()
    } | {
        "Source only": accuracy(folder / "baseline_predictions.csv", target),
        "acclimate": own,
        "Regret": best - own,
        "Verdict": summary["verdict"],
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    options, means, listed = arguments.parse_args(), [], []
    warnings.simplefilter("ignore")
    skip_pictures()
    for suite in options.only:
        found = {}
        for pair in pairs(options.data, suite):
            folder = options.out / suite / pair.name
            found[pair.title] = kept(
                folder.with_name(f"{pair.name}.json"), partial(measure, pair, folder)
            )
        own = pd.DataFrame(list(found.values()), list(found), [*COLUMNS, "Regret", "Verdict"])
        worst = f"{(own['acclimate'] - own['Source only']).min():+.1f}"
        scores = own[COLUMNS].mean().astype(object).fillna("")
        regret = own["Regret"].mean(), own["Regret"].max()
        means.append([TITLES[suite], len(own), *scores, worst, *regret])
        shown = own[["Source only", "LightGBM", "acclimate", "Verdict"]].astype(object).fillna("")
        listed += shown.reset_index().to_numpy().tolist()
    tables = [
        Table("", ["Suite", "Pairs", *COLUMNS, "Worst pair", "Regret", "Worst regret"], means),
        Table("Each pair", ["Pair", *shown.columns], listed),
    ]
    save("tables", "Tables", METHOD, tables, is_standard(arguments, options))


if __name__ == "__main__":
    main()
