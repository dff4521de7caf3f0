"""Putting the user's estimator to a run's source: fitting it if need be, and holding rows out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.copies import repeat_by_nature
from acclimate.data.dataset import Dataset
from acclimate.data.labels import class_name
from acclimate.data.pool import Pool
from acclimate.data.reading_options import Reading
from acclimate.data.sheets import same_class
from acclimate.data.splitters import BY_ROW
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.learners.own.columns import likely_forms
from acclimate.learners.own.estimator import (
    Fold,
    OwnEstimator,
    Usage,
    check_estimator,
    fit_own,
    is_fitted,
)
from acclimate.modalities.registry import modality_of
from acclimate.runtime.progress import say, warning_only_if
from acclimate.saved.estimator_files import dumped, read_estimator
from acclimate.tasks.regression.task import as_regression


def _copies(dataset: Dataset) -> np.ndarray:
    """Return keys that are equal for copies of an item, whatever ids the copies were given."""
    if not isinstance(dataset.sources[0].content, pd.DataFrame):
        return np.concatenate([items.keys for items in dataset.sources])
    modality, apart = modality_of(dataset.kind), replace(dataset)
    with warning_only_if(lambda _: False):  # The run itself reads these columns, and warns then.
        source = Pool.join([modality.sketch(apart, items)[0] for items in dataset.sources])
        target = (
            modality.sketch(apart, dataset.target)[0].keys if dataset.target else source.keys[:0]
        )
        layout = modality.column_layout(apart)
    blocks = columns.categories if layout and (columns := layout.native_columns) else None
    return (
        np.arange(len(source))
        if repeat_by_nature(source, dataset.labels, target, blocks)
        else source.keys
    )


def _folds(dataset: Dataset, seed: int) -> list[Fold]:
    if grouping := dataset.grouping:
        splitter, groups = grouping.splitter, [*map(grouping.numbers, dataset.sources)]
    else:
        splitter, groups = BY_ROW, [_copies(dataset)]
    together = np.concatenate(groups)
    held = splitter.split(dataset.task.strata(dataset.labels), together, seed)
    rests = [splitter.rest(together, each) for each in held]
    if grouping:  # Another group may have a copy of a held-out item.
        copies = _copies(dataset)
        clean = [r[~np.isin(copies[r], copies[h])] for r, h in zip(rests, held, strict=True)]
        rests = [some if len(some) else rest for some, rest in zip(clean, rests, strict=True)]
    return list(zip(rests, held, strict=True))


def scored(
    dataset: Dataset, estimator: Any, usage: Usage, X: Any, seed: int = 0
) -> tuple[Dataset, OwnEstimator]:
    """`X` has the items of the sources, in turn, and they come back with held-out scores."""
    if not dataset.classes:
        usage = usage.model_copy(update={"scale": as_regression(dataset.task).transform})
    stated = [items.weights for items in dataset.sources if items.weights is not None]
    weights = np.concatenate(stated) if stated else None
    own, scores = fit_own(estimator, usage, X, dataset.labels, _folds(dataset, seed), weights)
    parts = np.split(scores, np.cumsum([len(items) for items in dataset.sources])[:-1])
    pairs = zip(dataset.sources, parts, strict=True)
    return replace(dataset, sources=tuple(replace(s, own_scores=part) for s, part in pairs)), own


def _own_labels(estimator: Any, classes: Sequence[str], reading: Reading) -> tuple[Any, ...]:
    """What the estimator calls each class. One still to be fitted gets them as pandas would."""
    if not classes or getattr(estimator, "classes_", None) is None:
        are_whole = all(name.lstrip("-").isdecimal() and str(int(name)) == name for name in classes)
        return tuple(map(int, classes) if are_whole else classes)
    theirs = np.asarray(estimator.classes_).tolist()
    found = {
        same_class(reading.renamed(class_name(label)), list(classes)): label for label in theirs
    }
    if None in found or len(found) < len(theirs):
        raise AcclimateError(
            f"Your estimator's classes are {listing(theirs, 10)}, but the source's are "
            f"{listing(classes, 10)}. Write the source's labels as the estimator has them."
        )
    return tuple(found.get(name, name) for name in classes)


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], pd.DataFrame):
        # Joining turns Categoricals into objects if one of them has a category of its own.
        categorical = dict.fromkeys(parts[0].select_dtypes("category"), "category")
        return pd.concat(parts, ignore_index=True).astype(categorical)
    return (
        [one for part in parts for one in part]
        if isinstance(parts[0], list)
        else np.concatenate(parts)
    )


def with_estimator(dataset: Dataset, given: Any) -> tuple[Dataset, OwnEstimator]:
    """A fitted one is used as it is. Otherwise a clone is fitted on the source."""
    if dataset.own:
        raise AcclimateError("Give your model as --estimator or --baseline-predictions, not both.")
    estimator = read_estimator(given)
    check_estimator(estimator, bool(dataset.classes))
    was_fitted, labels = (
        is_fitted(estimator),
        _own_labels(estimator, dataset.classes, dataset.reading),
    )
    say("Testing your estimator on the source.")
    errors: list[Exception] = []
    # XGBoost learns only classes that are numbered from 0.
    namings = dict.fromkeys([labels] if was_fitted else [labels, tuple(range(len(labels)))])
    for labels, form in product(namings, likely_forms(estimator, dataset.sources[0], was_fitted)):
        usage = Usage(labels=labels, form=form, was_fitted=was_fitted)
        try:
            X = _joined([*map(form.of, dataset.sources)])
            dataset, own = scored(dataset, estimator, usage, X)
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
        else:
            dumped(own.fitted)  # Refuse now what the run could not keep.
            return dataset, own
    raise AcclimateError(
        f"Your estimator fails on {dataset.sources[0].name}: {errors[0]}\nIt gets the columns as "
        "they are in the table, so put any preprocessing with it in a Pipeline, or give its "
        "predictions with --baseline-predictions."
    ) from errors[0]
