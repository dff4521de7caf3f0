import math

import pytest
import torch
import torch.nn.functional as F
from lightly.loss import BarlowTwinsLoss, NTXentLoss, SwaVLoss

from acclimate.training.methods.barlow import barlow_twins_loss
from acclimate.training.methods.fixmatch import pseudo_label_loss
from acclimate.training.methods.simclr import nt_xent_loss
from acclimate.training.methods.swav import sinkhorn, swapped_prediction_loss


def assert_same_loss_and_gradients(ours, theirs, views):
    inputs = torch.randn(
        views, 24, 10, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    losses = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(loss, inputs)[0] for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.1, 0.5])
def test_simclr_agrees_with_lightly(temperature):
    assert_same_loss_and_gradients(
        lambda a, b: nt_xent_loss(a, b, temperature), NTXentLoss(temperature), 2
    )


def test_barlow_twins_agrees_with_lightly():
    assert_same_loss_and_gradients(
        lambda a, b: barlow_twins_loss(a, b, 0.0051), BarlowTwinsLoss(0.0051), 2
    )


@pytest.mark.parametrize("crops", [2, 5])
def test_swav_agrees_with_lightly(crops):
    def ours(*views):
        scores = [F.normalize(view) for view in views]
        return swapped_prediction_loss(scores, [sinkhorn(s, 0.05, 3) for s in scores[:2]], 0.1)

    def theirs(*views):
        scores = [F.normalize(view) for view in views]
        return SwaVLoss(0.1, 3, 0.05)(scores[:2], scores[2:]).squeeze()

    assert_same_loss_and_gradients(ours, theirs, crops)


def test_sinkhorn_spreads_items_over_prototypes():
    scores = torch.rand(60, 6, generator=torch.Generator().manual_seed(0)) * 0.2
    scores[:, 0] += 0.7
    codes = sinkhorn(scores, 0.05, 50)
    torch.testing.assert_close(codes.sum(1), torch.ones(60))
    torch.testing.assert_close(codes.sum(0), torch.full((6,), 10.0), atol=0.01, rtol=0)


def test_fixmatch_worked_example():
    weak = torch.tensor([[0.96, 0.04], [0.6, 0.4], [0.02, 0.98], [0.5, 0.5]])
    strong = torch.tensor([[0.5, 0.5], [0.1, 0.9], [0.75, 0.25], [0.9, 0.1]]).log()
    loss, used = pseudo_label_loss(weak, strong, threshold=0.95)
    # Items 0 and 2 pass, with labels 0 and 1; the mean is over all four.
    assert used.tolist() == [1, 0, 1, 0]
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 4)
