"""The kept estimator answers as it does when it is called on the user's own DataFrame."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from estimator_samples import NUMBERS, encoded, fitted, lightgbm, parcels, xgboost
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as with_sampler
from scipy import stats
from sklearn.compose import make_column_selector
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from acclimate.data.options import Reading
from acclimate.deploy.requests import CSV, JSON, Body, items_of, one_row
from acclimate.modalities.reading import read, read_dataset, reader_of
from acclimate.models.user_estimator.columns import likely_forms
from acclimate.models.user_estimator.estimator import Usage
from acclimate.models.user_estimator.storage import dumped, loaded
from acclimate.pipeline.baselines import with_estimator

TREES = ["level", "count", "insured", "shop", "box size"]
ENCODED = ["rate", "town", "note", "code", "paid", "signed", "shop", "level", "band"]
IMPUTED = ["code", "signed", "town"]


def in_every_form(rows, folder):
    """Yield the items of `rows`, as each kind of input gives them."""
    plain = rows.astype({name: str for name in ["band"] if name in rows})
    rows.to_csv(folder / "rows.csv", index=False)
    plain.to_parquet(folder / "rows.parquet")
    (folder / "rows.json").write_text(records := plain.to_json(orient="records"))
    for given in (rows, *sorted(folder.glob("rows.*"))):
        yield read(given, labelled=False, like="table")
    for kind, text in ((CSV, rows.to_csv(index=False)), (JSON, f'{{"inputs": {records}}}')):
        yield items_of(Body(kind, text.encode()).decoded(), reader_of("table"), Reading())
    yield one_row(json.loads(records)[0], reader_of("table"), Reading())


@pytest.mark.parametrize(
    ("estimator", "columns"),
    [
        (lightgbm(), TREES),
        (xgboost(enable_categorical=True), TREES),
        (HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3), TREES),
        (encoded(ENCODED), ENCODED),
        (
            encoded(
                IMPUTED,
                encoder=make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()),
            ),
            IMPUTED,
        ),
    ],
    ids=["lightgbm", "xgboost", "histogram", "encoded", "imputed"],
)
@pytest.mark.parametrize("is_file", [False, True])
def test_every_input_gives_the_estimators_own_answers(estimator, columns, is_file, tmp_path):
    mine, source, rows = fitted(estimator, columns), parcels(120, 0), parcels(30, 1)[columns]
    source.to_csv(tmp_path / "source.csv", index=False)
    dataset = read_dataset(tmp_path / "source.csv" if is_file else source, None)
    saved, expected = with_estimator(dataset, mine)[1].usage, mine.predict_proba(rows)
    form = Usage.model_validate_json(saved.model_dump_json()).form
    for items in in_every_form(rows, tmp_path):
        np.testing.assert_allclose(mine.predict_proba(form.of(items)), expected[: len(items)], 1e-6)


def test_a_new_category_is_not_taken_for_a_gap():
    table = parcels(120, 0).astype({"town": "category"})
    mine = encoded(["town"]).fit(table[["town"]], table["label"])
    form = likely_forms(mine, read(table, labelled=True), True)[0]
    rows = pd.DataFrame({"town": ["Fir", np.nan], "count": 1})
    given = form.of(read(rows, labelled=False, like="table"))
    np.testing.assert_allclose(mine.predict_proba(given), mine.predict_proba(rows))


def test_a_released_runs_description_of_its_columns_is_still_understood():
    saved = Path(__file__).parents[1] / "fixtures/61b32e5/estimator_usage.json"
    rows = pd.DataFrame({"c": ["lo", "hi"], "box size": [0.5, 1.5]})
    given = Usage.model_validate_json(saved.read_text()).form.of(read(rows, labelled=False))
    assert given.to_dict() == rows.to_dict()
    assert given["c"].dtype == "category"


@pytest.mark.parametrize(
    ("estimator", "columns"),
    [
        (xgboost(enable_categorical=True), ["town", "count"]),
        (StackingClassifier([("one", LogisticRegression())], cv=2), NUMBERS),
    ],
    ids=["xgboost", "stacking"],
)
def test_an_unfitted_one_learns_from_a_file_with_named_classes(estimator, columns, tmp_path):
    table = parcels(60, 0).assign(label=lambda t: np.where(t["count"] > 4, "many", "few"))
    table[[*columns, "label"]].to_csv(tmp_path / "source.csv", index=False)
    dataset, own = with_estimator(read_dataset(tmp_path / "source.csv", None), estimator)
    chosen = np.array(dataset.classes)[own.score_items(dataset.sources[0]).argmax(1)]
    assert np.mean(chosen == table["label"]) > 0.9


ORDINARY = {
    "index": encoded(pd.Index(["shop"])),
    "series": encoded(pd.Series(["shop"])),
    "selector": encoded(make_column_selector(dtype_include=np.number), encoder=StandardScaler()),
    "histogram": HistGradientBoostingClassifier(
        max_iter=2, early_stopping=True, scoring="f1", random_state=0
    ),
    "search": RandomizedSearchCV(
        LogisticRegression(),
        {"C": stats.loguniform(0.1, 9), "tol": stats.expon(scale=0.01), "max_iter": range(90, 99)},
        n_iter=1,
        cv=2,
        random_state=0,
    ),
    "clip": make_pipeline(
        FunctionTransformer(np.clip, kw_args={"a_min": 0, "a_max": 3}), LogisticRegression()
    ),
    "truths as keys": LogisticRegression(class_weight={False: 3, True: 1}),
    "sampler": with_sampler(SMOTE(random_state=0), LogisticRegression()),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_estimator_is_kept_whole(name):
    columns = NUMBERS if name in ("clip", "sampler") else [*NUMBERS, "shop"]
    mine, rows = fitted(ORDINARY[name], columns), parcels(9, 1)
    kept, expected = loaded(dumped(mine), "it", ""), mine.predict_proba(rows[columns])
    np.testing.assert_array_equal(kept.predict_proba(rows[columns]), expected)
    np.testing.assert_allclose(fitted(kept, columns).predict_proba(rows[columns]), expected)
