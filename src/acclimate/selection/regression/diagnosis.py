"""How the target differs from the source, in the two ways that matter to a model of a number.

Another population moves along the directions in which the source itself varies, and the model
has learnt what that means. Another instrument also moves in directions in which the source hardly
varies. The model was never told what those mean, so what it makes of them is arbitrary.
"""

import numpy as np

from acclimate.adapters.base import Diagnosis
from acclimate.adapters.domain_scaling import to_source_units
from acclimate.adapters.regression.scaling import MOST_DOUBT, RescaledTarget
from acclimate.heads.base import Head
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet

SAMPLE, PROBES, MOVES = 1000, 200, 24
FAMILIAR = 0.99
"""The share of the source's variance that lies in its familiar directions."""
FEWEST_HELD_OUT = 20


def unfamiliar_moves(data: FeatureSet, head: Head) -> np.ndarray:
    """(MOVES, D) offsets like the target's unfamiliar one, each direction's sign at random."""
    generator, moves = np.random.default_rng(data.seed), np.zeros((MOVES, data.source.shape[1]))
    source = data.source[generator.permutation(len(data.source))[:SAMPLE]]
    used = data.measured & (np.ptp(source, axis=0) > 0)
    if not used.any():
        return moves
    offset = -to_source_units(data)[1][0, used]
    rows = source[:, used] - source[:, used].mean(0, dtype=np.float64)
    # A true change in the label moves the features too, perhaps along a faint direction.
    scores = head.all_scores(source)[:, 0]
    change = head.all_scores(data.target[:SAMPLE]).mean() - scores.mean()
    offset = offset - change * (scores - scores.mean()) @ rows / (len(rows) * scores.var() + 1e-12)

    spread = rows.std(0)
    _, lengths, axes = np.linalg.svd(rows / spread, full_matrices=False)
    familiar = np.searchsorted(np.cumsum(lengths**2) / np.sum(lengths**2), FAMILIAR) + 1
    axes = axes[familiar:]
    signs = generator.choice([-1, 1], (MOVES, len(axes)))
    moves[:, used] = (signs * (axes @ (offset / spread))) @ axes * spread
    return moves


def misleading(data: FeatureSet, head: Head, moves: np.ndarray) -> float:
    """How far such moves typically take the mean score."""
    probes = data.source[np.random.default_rng(data.seed).permutation(len(data.source))[:PROBES]]
    before = head.all_scores(probes).mean()
    changes = [head.all_scores(probes + move).mean() - before for move in moves]
    return float(np.sqrt(np.mean(np.square(changes))))


def diagnose(fit: CrossFit, moves: np.ndarray) -> Diagnosis:
    data, head = fit.data, fit.head
    doubt = misleading(data, head, moves)
    scaled = RescaledTarget().fit(data, head).all_scores(data.target[:SAMPLE])
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=data.shift.significant or doubt >= MOST_DOUBT,
        can_validate=len(fit.held) >= FEWEST_HELD_OUT,
        outside=data.shift.outside,
        doubt=doubt,
        scaled_spread=float(scaled.std() / (fit.held_out.std() + 1e-12)),
    )
