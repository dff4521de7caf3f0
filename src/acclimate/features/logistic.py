"""Logistic regression on standardised source features: the source-only head."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from acclimate.methods.base import Stage


class LogisticConfig(Stage):
    regularisation: float = Field(1, gt=0)


def fit_logistic(
    features: np.ndarray, labels: np.ndarray, classes: int, regularisation: float = 1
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
        [weight, bias], max_iter=150, history_size=10, line_search_fn="strong_wolfe"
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


def cross_validated(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: int = 3
) -> np.ndarray:
    """(N, classes) probabilities, each from a head that did not see that row."""
    fold_of = np.argsort(np.argsort(labels, kind="stable")) % folds
    probabilities = np.empty((len(labels), classes), np.float32)
    for fold in np.unique(fold_of):
        held = fold_of == fold
        head = fit_logistic(features[~held], labels[~held], classes)
        probabilities[held] = logistic_probabilities(head, features[held])
    return probabilities
