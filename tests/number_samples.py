"""Small data with a number for its label."""

import numpy as np
import pandas as pd

BANDS = np.linspace(0, 1, 40)


def _peak(centre, width):
    return np.exp(-(((BANDS - centre) / width) ** 2))


def spectra(count, seed=0, instrument=0.0, dose=0.0, interferent=0.0):
    """A faint peak that follows the label, under a baseline that varies far more.

    Another `instrument` adds a fixed ripple, and an `interferent` a peak that overlaps the label's.
    """
    generator = np.random.default_rng(seed)
    label = generator.normal(100 + 10 * dose, 10, count)
    factors = generator.normal(size=(count, 3))
    rows = np.outer(label - 100, _peak(0.5, 0.1)) / 100 + factors[:, :1] + factors[:, 1:2] * BANDS
    rows += instrument * (np.random.default_rng(99).normal(size=len(BANDS)) + _peak(0.5, 0.1))
    rows += interferent * np.outer(factors[:, 2], _peak(0.55, 0.05))
    rows += generator.normal(0, 0.01, rows.shape)
    return pd.DataFrame(rows).add_prefix("band_").assign(label=label)


def houses(count, seed=0, larger=0.0, inflation=1.0):
    """Prices that are products of their causes, with a category and gaps."""
    generator = np.random.default_rng(seed)
    size, age = generator.normal(larger, 1, count), generator.uniform(0, 50, count)
    district = generator.choice(["north", "south", "centre"], count)
    logs = 0.6 * size - age / 100 + 0.5 * (district == "centre") + generator.normal(0, 0.15, count)
    age[::9] = np.nan
    price = (inflation * 200_000 * np.exp(logs)).round(2)
    return pd.DataFrame({"size": size, "age": age, "district": district, "label": price})


def error(table, truth):
    return float(np.mean(np.abs(table["label"].to_numpy() - truth["label"].to_numpy())))


def coverage(table, truth):
    return float(truth["label"].between(table["low"], table["high"]).mean())
