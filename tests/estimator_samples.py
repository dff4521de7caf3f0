"""A table with every common type of column, and small estimators to fit on it."""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

NUMBERS = ["box size", "count"]


def parcels(count, seed):
    generator = np.random.default_rng(seed)

    def drawn(*values, dtype=None):
        return pd.Series(
            [values[n] for n in generator.integers(len(values), size=count)], dtype=dtype
        )

    table = pd.DataFrame(
        {
            "box size": generator.normal(size=count).round(1),
            "count": drawn(*range(9)),
            "weight": drawn(-1.5, 0.5, 2.5, np.nan),
            "rate": drawn(0.1, 0.2, 0.3, dtype=np.float32),
            "town": drawn("Ash", "Elm", "Oak", np.nan),
            "note": drawn("late", "lost", None, dtype=object),
            "code": drawn("7", "12", "30"),
            "paid": drawn(True, False),
            "signed": drawn(True, False, np.nan, dtype=object),
            "insured": drawn(True, False, None, dtype="boolean"),
            "shop": drawn(130, 2, 11, dtype="category"),
            "level": drawn("lo", "mid", "hi", dtype=pd.CategoricalDtype(["lo", "mid", "hi"], True)),
            "band": pd.cut(generator.normal(size=count), [-9, -0.5, 0.5, 9]),
        }
    )
    risk = table["box size"] + table["count"] / 4 + table.isna().sum(axis=1)
    risk += 2 * (table["shop"] == 11) + 2 * (table["level"] == "mid") + table["paid"]
    return table.assign(label=(risk > 4).astype(int))


def encoded(columns, last=None, encoder=None):
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    steps = make_column_transformer((encoder, columns), remainder="passthrough")
    return make_pipeline(steps, LogisticRegression() if last is None else last)


def lightgbm(kind=LGBMClassifier, **options):
    small = {"min_child_samples": 3, "min_data_per_group": 3, "num_leaves": 8}
    return kind(n_estimators=3, n_jobs=1, verbose=-1, **small, **options)


def xgboost(kind=XGBClassifier, **options):
    return kind(n_estimators=3, max_depth=4, n_jobs=1, **options)


def fitted(estimator, columns):
    table = parcels(120, 0)
    return estimator.fit(table[columns], table["label"])
