"""Untuned peers that work on features: scikit-learn, SKADA and LightGBM."""

from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import skada
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize

logistic = partial(LogisticRegression, max_iter=300)


def on_features(source, labels, target):
    """Each linear peer's name and predictions."""
    rows = StandardScaler().fit(source).transform(np.vstack([source, target]))
    known, unknown = np.split(rows, [len(source)])
    yield "Logistic", logistic().fit(known, labels).predict(unknown)
    centred = [normalize(one - one.mean(0)) for one in (known, unknown)]
    yield "Centred logistic", logistic(C=10).fit(centred[0], labels).predict(centred[1])
    classes, numbers = np.unique(labels, return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    for name, model in (
        ("CORAL", skada.CORAL(logistic())),
        ("Subspace", skada.SubspaceAlignment(logistic(), n_components=min(50, *unknown.shape))),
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
