"""Small trained classifiers, in the forms in which users have them."""

import numpy as np
import torch
from PIL import Image
from samples import SHAPES, shape_images
from torch import nn

CLASSES = ["pillar", "bar", "box"]
"""Not in alphabetical order, so that a run must keep the network's own."""
QUICK = {"teacher": "none", "steps": 3}


class OwnNet(nn.Module):
    """As people write them: with `view`, a constant, dropout and a last log-softmax."""

    def __init__(self, outputs=3):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 6, 2, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.AvgPool2d(2)
        )
        self.gain, self.dropout = torch.tensor([1.5]), nn.Dropout(0.1)
        self.out = nn.Linear(6 * 4 * 4, outputs)

    def forward(self, images):
        maps = self.body(images * self.gain)
        logits = self.out(self.dropout(maps.view(maps.size(0), -1)))
        return logits.log_softmax(1) if logits.shape[1] > 1 else logits


def as_tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255


def trained(build, prepare=lambda image: as_tensor(np.array(image)[None])[0], steps=30):
    torch.manual_seed(0)
    module, (images, labels) = build(), shape_images(48)
    inputs = torch.stack([prepare(Image.fromarray(image)) for image in images])
    wanted = torch.tensor([CLASSES.index(label) for label in labels])
    optimiser = torch.optim.Adam(module.train().parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(inputs), wanted).backward()
        optimiser.step()
    torch.optim.swa_utils.update_bn([inputs], module)
    return module.eval()


def hazy(count=45, seed=1):
    """A target that batch norm's statistics repair."""
    images, labels = shape_images(count, seed)
    assert set(labels) == set(SHAPES)
    return (images * 0.12 + 190).astype(np.uint8), labels


@torch.no_grad()
def answers(module, transform, files):
    """The probabilities that the user's own code gives for some files."""
    output = module.eval()(torch.stack([transform(Image.open(f).convert("RGB")) for f in files]))
    return getattr(output, "logits", output).softmax(1).numpy()
