"""Logistic regression on standardised source features: the source-only head."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import nn

from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State

SEARCHED = (1000, 100, 10, 1, 0.1)
FEWEST_TO_SEARCH_ON = 50
SEARCH_ITERATIONS = 40


class LogisticConfig(Stage):
    regularisation: PositiveFloat | Literal["search"] = 1.0

    def run(self, state: State, context: Context) -> State:
        model, (features, source) = state.model, state.embed_source(context.seed)
        problem, strength = (features, source.labels, len(model.classes)), self.regularisation
        if strength == "search":
            strength = best_regularisation(*problem)
        model.head = fit_logistic(*problem, strength).to(model.device)
        return state


def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    regularisation: float = 1,
    iterations: int = 150,
) -> nn.Linear:
    """scikit-learn's objective with C = 1 / regularisation. The scaling is folded into the head."""
    rows, targets = torch.from_numpy(features), torch.from_numpy(labels)
    centre, spread = rows.mean(0), rows.std(0, correction=0)
    # A feature that the source hardly varies must not be magnified on the target.
    spread = torch.where(spread > 1e-6 * centre.abs(), spread, torch.inf)
    spread = spread.clamp_min(0.05 * spread.median().nan_to_num(posinf=0))
    standardised = (rows - centre) / spread
    weight = torch.zeros(classes, rows.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> torch.Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(standardised, weight, bias), targets)
        loss = loss + regularisation * weight.square().sum() / (2 * len(rows))
        loss.backward()
        return loss

    solver.step(objective)
    head: nn.Linear = nn.utils.skip_init(nn.Linear, rows.shape[1], classes)
    with torch.no_grad():
        head.weight.copy_(weight / spread)
        head.bias.copy_(bias - head.weight @ centre)
    return head


def logistic_probabilities(head: nn.Module, features: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return np.asarray(head(torch.from_numpy(features)).softmax(1))


def _folds(labels: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(np.argsort(labels, kind="stable")) % count


def best_regularisation(features: np.ndarray, labels: np.ndarray, classes: int) -> float:
    """By the loss on a held-out quarter, from the strongest down until it stops falling."""
    held = _folds(labels, 4) == 0
    # A class that the rest never shows would favour the head that is least sure of anything.
    held &= np.isin(labels, labels[~held])
    if held.sum() < FEWEST_TO_SEARCH_ON:
        return 1
    best, lowest = 1.0, np.inf
    for regularisation in SEARCHED:
        head = fit_logistic(
            features[~held], labels[~held], classes, regularisation, SEARCH_ITERATIONS
        )
        with torch.no_grad():
            logits = head(torch.from_numpy(features[held]))
        if (loss := float(F.cross_entropy(logits, torch.from_numpy(labels[held])))) >= lowest:
            break
        best, lowest = regularisation, loss
    return best


def cross_validated(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: int = 3
) -> np.ndarray:
    """(N, classes) probabilities, each from a head that did not see that row."""
    fold_of = _folds(labels, folds)
    probabilities = np.empty((len(labels), classes), np.float32)
    for fold in np.unique(fold_of):
        held = fold_of == fold
        head = fit_logistic(features[~held], labels[~held], classes)
        probabilities[held] = logistic_probabilities(head, features[held])
    return probabilities
