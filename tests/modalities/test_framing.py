"""A user's preprocessing is measured, and then repeated exactly."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms as T

from acclimate import AcclimateError
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.framing import measured
from acclimate.models.formats import NO_NETWORK

NORMALISE = [T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))]
TRANSFORMS = {
    "cropped": lambda: T.Compose([T.Resize(40), T.CenterCrop(33), *NORMALISE]),
    "oblong": lambda: T.Compose([T.Resize((24, 40), T.InterpolationMode.LANCZOS), *NORMALISE]),
    "grey": lambda: T.Compose([T.Grayscale(3), T.Resize((32, 32)), *NORMALISE]),
    "squashed": lambda: timm.data.create_transform(48, crop_pct=0.9, crop_mode="squash"),
    "processor": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 48}),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_pictures_come_out_as_from_the_transform_itself(name):
    transform, generator = TRANSFORMS[name](), np.random.default_rng(1)
    framing, statistics = measured(transform, "RGB", 33)
    size, aspect = max(framing.height, framing.width), framing.width / framing.height
    layout = ImageFormat(size=size, channels=3, aspect=aspect, framing=framing)
    mean, deviation = (torch.tensor(one).float().view(3, 1, 1) for one in statistics)
    for shape in generator.integers(20, 200, (12, 2)):
        pixels = generator.integers(256, size=(*shape, 3), dtype=np.uint8)
        wanted = transform(Image.fromarray(pixels))
        wanted = wanted["pixel_values"][0] if name == "processor" else wanted
        inputs = layout.to_inputs(layout.conform(pixels[None]), torch.device("cpu"))
        found = layout.normalise(inputs, mean, deviation, NO_NETWORK)[0]
        assert ((found - torch.as_tensor(wanted)) * deviation).abs().mean() < 0.5 / 255


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.RandomResizedCrop(32), *NORMALISE], "without random changes"),
        ([T.Resize((32, 32)), *NORMALISE, lambda x: x.flip(0)], "does more than"),
        (NORMALISE, "no fixed size"),
        ([T.Resize(32)], "must turn a Pillow image into a tensor|no fixed size"),
    ],
)
def test_a_transform_that_cannot_be_repeated_is_refused(steps, message):
    torch.manual_seed(0)
    with pytest.raises(AcclimateError, match=message):
        measured(T.Compose(steps), "RGB", None)
