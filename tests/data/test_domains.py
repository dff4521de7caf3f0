"""Copies of a row neither flatter a model nor count as evidence, unless they repeat by nature."""

import numpy as np
import pandas as pd
import pytest
from everyday_tables import accuracy, adapted, clouds, rents, unlabelled
from sklearn.tree import DecisionTreeClassifier

import acclimate
from acclimate.data.splitters import BY_ROW


def repeated(frame, times):
    rows = frame.loc[frame.index.repeat(times)].sample(frac=1, random_state=0)
    return rows.assign(order_id=np.arange(len(rows)))


@pytest.mark.parametrize("make", [clouds, rents])
def test_a_join_that_repeats_every_row_changes_nothing(make):
    source, target = make(0), make(1)
    clean, joined = adapted(source, target), adapted(pd.concat([source] * 6), target)
    assert joined.summary["estimated_interval"] == clean.summary["estimated_interval"]
    assert joined.predict(unlabelled(target)).equals(clean.predict(unlabelled(target)))


@pytest.mark.parametrize("estimator", [None, DecisionTreeClassifier(random_state=0)])
def test_rows_repeated_unevenly_do_not_flatter(estimator):
    source, target = clouds(0, gap=1, columns=10), clouds(1, 1000, gap=1, columns=10)
    source = repeated(source, np.resize([1, 2, 3, 30], len(source)))
    model = adapted(source, target := target.assign(order_id=target.index), estimator=estimator)
    assert model.summary["source_accuracy"] < accuracy(model, target) + 0.1


def test_many_yes_or_no_columns_are_not_few_values():
    def answers(seed):
        draw = np.random.default_rng(seed)
        frame = pd.DataFrame(draw.integers(2, size=(200, 14))).add_prefix("q")
        return frame.assign(label=draw.choice(["a", "b"], 200))

    assert adapted(repeated(answers(0), 6), answers(1)).summary["source_accuracy"] < 0.62


@pytest.mark.parametrize("has_target", [True, False])
def test_rows_of_few_values_repeat_by_nature(has_target):
    shops = np.random.default_rng(0).integers(20, size=600)
    frame = pd.DataFrame({"shop": [f"shop {n}" for n in shops], "label": shops % 2})
    if has_target:  # Columns that depend on each other: only the target shows that rows recur.
        frame = frame.assign(**{f"kind{n}": (shops * n % 7).astype(str) + "x" for n in (1, 2, 3)})
        summary = adapted(frame[:400], frame[400:]).summary
    else:
        summary = acclimate.adapt(frame, quiet=True).summary
    assert summary["source_accuracy"] > 0.95


def test_a_trained_network_is_validated_on_no_copy_of_its_training_items():
    copies = np.tile(np.arange(100), 3)
    held = BY_ROW.validation(copies % 2, copies, 0.2, seed=0)
    assert held.sum() == 60 and not set(copies[held]) & set(copies[~held])


def test_sources_that_overlap_do_not_flatter():
    source, target = clouds(0, gap=1, columns=10), clouds(1, 1000, gap=1, columns=10)
    model = adapted([source[:270], source[30:]], target)
    assert model.summary["source_accuracy"] < accuracy(model, target) + 0.1


def orders(seed):
    """Of 40 products, each with a chance of its own to be returned."""
    draw, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    products = pd.DataFrame({"sku": [f"s{n}" for n in range(40)], "kg": fixed.random(40).round(2)})
    chosen = draw.integers(40, size=1500)
    is_returned = draw.random(1500) < fixed.choice([0.05, 0.95], 40)[chosen]
    return products.iloc[chosen].assign(label=np.where(is_returned, "returned", "kept"))


def test_orders_of_a_few_products_are_not_thinned_without_a_target():
    assert accuracy(acclimate.adapt(orders(0), quiet=True), orders(1)) > 0.92


def test_a_table_of_counts_teaches_what_its_rows_would():
    counts = orders(0).value_counts().reset_index()
    model = adapted(counts, orders(1), weight_column="count")
    assert accuracy(model, orders(1)) > 0.92 and model.summary["counts"]["source"] == 1500
