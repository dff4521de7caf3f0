"""The quicker routes through training give what the plain ones do."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from samples import prepared

from acclimate.modalities.images.backbones import SmallCNN
from acclimate.models.networks import hardware
from acclimate.training.loop import Trainer
from acclimate.training.recipe import Runner
from acclimate.training.stage import State


@pytest.mark.parametrize(("channels", "side"), [(3, 8), (1, 6), (3, 7)])
def test_the_first_layer_has_a_plain_convolutions_gradients(channels, side):
    torch.manual_seed(0)
    layer = SmallCNN(channels, side, 4, 1, False).double().levels[0][0]
    images = torch.rand(2, channels, side, side, dtype=torch.float64, requires_grad=True)

    def gradients(convolve):
        wrt = (images, layer.weight)
        first = torch.autograd.grad(convolve(images).sin().sum(), wrt, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), wrt)

    plain = partial(F.conv2d, weight=layer.weight, padding=2)
    torch.testing.assert_close(gradients(layer), gradients(plain))


@pytest.mark.parametrize(
    ("native", "keys", "chosen"),
    [
        (True, {"width": 32}, True),
        (True, {"width": 32, "bfloat16": False}, False),
        (True, {}, None),
        (False, {"width": 32}, None),
    ],
)
def test_bfloat16_is_chosen_where_the_cpu_has_it_and_it_pays(monkeypatch, native, keys, chosen):
    monkeypatch.setattr("acclimate.models.networks.hardware.has_bfloat16", lambda device: native)
    assert prepared("erm", {"depth": 2} | keys)[0].bfloat16 is chosen


@pytest.mark.slow
@pytest.mark.parametrize("method", ["erm", "fixmatch", "simclr", "swav", "barlow", "adversarial"])
def test_a_bfloat16_step_follows_the_float32_one(monkeypatch, method):
    recipe, domains, model = prepared(
        method, {"bfloat16": True, "threshold": 0} if method == "fixmatch" else {"bfloat16": True}
    )

    def first_loss(native):
        monkeypatch.setattr(hardware, "has_bfloat16", lambda device: native)
        trainer = Trainer(recipe.stages[0], State(model, domains), Runner(recipe))
        loss = float(trainer.learn(trainer.batch(0), 0)["loss"])
        assert all(
            w.dtype == torch.float32 and w.isfinite().all() for w in trainer.model.parameters()
        )
        return loss

    narrow, full = first_loss(True), first_loss(False)
    assert narrow != full and narrow == pytest.approx(full, rel=0.05)
