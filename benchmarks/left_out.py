"""All that acclimate has fitted to the benchmark, fitted again with each data set left out."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
from adapting_runs import WEIGHTINGS
from scipy.optimize import minimize, nnls
from sklearn.linear_model import LogisticRegression

from acclimate.adapters import refinement
from acclimate.selection import verdict
from acclimate.selection.verdict import ROLES, Calibration

HARM, PRICE_OF_HARM = 3, 5
"""In points: the loss that counts as harm, and what such a run costs beyond its loss."""
OVERLAPS = np.arange(0.02, 0.21, 0.01)
COVERAGE = 0.975
"""That the interval aims at over all runs, so that it reaches 90% in the hardest kind of data."""
REFINEMENT_WEIGHTS = {
    "NETWORK_CENTRING": (0, refinement.NETWORK_CENTRING, 1),
    "NAMES_CENTRING": (0.5, refinement.NAMES_CENTRING, 1),
    "NEIGHBOURS_SHARE": (0.25, refinement.NEIGHBOURS_SHARE, 0.75),
    "OWN_WEIGHT": (0, refinement.OWN_WEIGHT, 0.6),
    "SOURCE_WEIGHTS": (
        {True: 0.25, False: 0.15},
        refinement.SOURCE_WEIGHTS,
        {True: 0.75, False: 0.45},
    ),
}
"""For correcting the labels of the user's network. The middle values are acclimate's."""


def _importance(runs):
    """Every set counts the same, and its own class shares as much as its uneven ones together."""
    return 1 / runs.groupby(["set", runs["draw"] > 0])["draw"].transform("size").to_numpy()


def _best(runs, accuracies):
    """The column of `accuracies` that gains the most, less the price of harm."""
    gains = accuracies - runs[["baseline"]].to_numpy()
    return int(np.argmax(_importance(runs) @ (gains - PRICE_OF_HARM * (gains < -HARM))))


def accuracy(runs):
    """Each run's, with the weights and the limit on overlap that the other sets favour."""
    found = runs["accuracy"].copy()
    for _, kind in runs[runs["weightings"].notna()].groupby("is_table"):
        for name, own in kind.groupby("set"):
            others = kind[kind["set"] != name]
            averaged = others[others["adapter"] == "average"]
            weighting = _best(averaged, np.stack(averaged["weightings"]))

            def by_limit(some, weighting=weighting):
                average = np.stack(some["weightings"])[:, [weighting]]
                is_apart = some[["overlap"]].to_numpy() <= OVERLAPS
                return np.where(is_apart, average, some[["priors"]])

            found[own.index] = by_limit(own)[:, _best(others, by_limit(others))]
    return found


def best_weights(runs):
    averaged = runs[(runs["adapter"] == "average") & runs["weightings"].notna()]
    return {
        "table" if is_table else "encoder": WEIGHTINGS[_best(own, np.stack(own["weightings"]))]
        for is_table, own in averaged.groupby("is_table")
    }


def by_refinement_weights(own, adapted, second, truth):
    """The accuracy of the corrected labels with every choice of weights. The middle one is ours."""
    found = []
    for weights in product(*REFINEMENT_WEIGHTS.values()):
        with patch.multiple(refinement, **dict(zip(REFINEMENT_WEIGHTS, weights, strict=True))):
            chances, obstacle = refinement.refined(own, adapted, second)
        found.append(100 * np.mean((own if obstacle else chances).argmax(1) == truth))
    return found


def refined_accuracy(runs):
    """Each run's, with the weights of the refinement that the other sets favour."""
    accuracies, found = np.stack(runs["weightings"]), np.zeros(len(runs))
    for name in runs["set"].unique():
        own = (runs["set"] == name).to_numpy()
        found[own] = accuracies[own, _best(runs[~own], accuracies[~own])]
    return found


def calibration(runs):
    """Fit the chance that adapting helped, the estimated accuracy, and its interval."""
    changed = runs[[signals["changed"] > 0 for signals in runs["signals"]]]
    signs = [verdict.promising_signs(signals)[1:] for signals in changed["signals"]]
    chance = LogisticRegression(C=3).fit(signs, changed["adapted"] > changed["baseline"])
    odds = *chance.intercept_, *chance.coef_[0]

    each = [(signals, role) for role in ROLES for signals in runs["signals"]]
    truth = pd.concat([runs[role] for role in ROLES]).to_numpy() / 100
    starts = np.array([verdict.starting_accuracy(signals) for signals, _ in each])
    losses = tuple(nnls(np.array([verdict.warning_signs(*one) for one in each]), starts - truth)[0])

    bare = [verdict.estimate(*one, Calibration(losses, (0, 0, 0))) for one in each]
    errors = np.abs([one.accuracy for one in bare] - truth)
    noise = [max(np.abs(np.subtract(one.interval, one.accuracy))) for one in bare]
    doubts = np.array([verdict.doubts(*one) for one in each])

    def pinball(reaches):
        beyond = errors - np.hypot(doubts @ np.abs(reaches), noise)
        return np.maximum(COVERAGE * beyond, (COVERAGE - 1) * beyond).mean()

    reaches = np.abs(minimize(pinball, np.full(doubts.shape[1], 0.3), method="Powell").x)
    return Calibration(losses, tuple(reaches), odds)


def judged(runs):
    """Each run's chance and estimate. Runs with stated class shares are scored but never fitted."""
    found, may_fit = {}, ~runs["control"].str.contains("stated")
    for name, own in runs.groupby("set"):
        fitted = calibration(runs[may_fit & (runs["set"] != name)])
        for place, run in own.iterrows():
            signals = run["signals"]
            estimate = verdict.estimate(signals, run["delivered"], fitted)
            low, high = 100 * np.array(estimate.interval)
            found[place] = {
                "chance": verdict.chance_helped(signals, fitted) if signals["changed"] else np.nan,
                "error": abs(100 * estimate.accuracy - run["accuracy"]),
                "covered": 100.0 * (low <= run["accuracy"] <= high),
                "width": high - low,
            }
    return pd.DataFrame.from_dict(found, orient="index")
