import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from acclimate.modalities.images import augment
from acclimate.modalities.images.augment import make_view
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.tables import cells as vectors
from acclimate.models.formats import Views

SIDE = 32
BILINEAR = InterpolationMode.BILINEAR


def pictures(channels=3, side=SIDE):
    levels = torch.randint(
        20, 230, (3, channels, side, side), generator=torch.Generator().manual_seed(0)
    )
    return levels / 255


def on_bytes(operation):
    return lambda image, *values: operation((image * 255).round().byte(), *values) / 255


def assert_each_image_matches(ours, images, theirs, *parameters, atol=2e-5):
    expected = [theirs(image, *values) for image, *values in zip(images, *parameters, strict=True)]
    torch.testing.assert_close(ours, torch.stack(expected), atol=atol, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        (augment.brightness, tv.adjust_brightness, [0.05, 0.9, 1.6]),
        (augment.contrast, tv.adjust_contrast, [0.05, 0.9, 1.6]),
        (augment.saturation, tv.adjust_saturation, [0.05, 0.9, 1.6]),
        (augment.sharpness, tv.adjust_sharpness, [0.05, 0.9, 1.6]),
        (augment.hue, tv.adjust_hue, [-0.4, 0.03, 0.25]),
        (augment.solarise, tv.solarize, [0.1, 0.5, 0.9]),
        (augment.posterise, on_bytes(tv.posterize), [4, 6, 8]),
        (augment.blur, lambda image, sigma: tv.gaussian_blur(image, 5, sigma), [0.3, 1.0, 2.0]),
        (augment.auto_contrast, tv.autocontrast, None),
        (augment.equalise, on_bytes(tv.equalize), None),
        (augment.invert, tv.invert, None),
        (augment.greyscale, lambda image: tv.rgb_to_grayscale(image, len(image)), None),
    ],
)
def test_colour_operations_agree_with_torchvision(ours, theirs, values, channels):
    images, parameters = pictures(channels), [values] if values else []
    assert_each_image_matches(
        ours(images.clone(), *map(torch.tensor, parameters)), images, theirs, *parameters
    )


def affine(translate=(0, 0), shear=(0, 0)):
    return lambda image: tv.affine(image, 0, list(translate), 1, list(shear), BILINEAR)


ZERO = torch.zeros(3)
SLANT = math.degrees(math.atan(0.3))


@pytest.mark.parametrize(
    ("matrices", "theirs"),
    [
        (augment.rotation(ZERO + 25), lambda image: tv.rotate(image, 25, BILINEAR)),
        (augment.shear(ZERO + 0.3, ZERO), affine(shear=(SLANT, 0))),
        (augment.shear(ZERO, ZERO + 0.3), affine(shear=(0, SLANT))),
        (augment.translation(ZERO + 0.25, ZERO - 0.125), affine(translate=(8, -4))),
        (augment.mirror(ZERO == 0), tv.horizontal_flip),
    ],
)
def test_geometric_operations_agree_with_torchvision(matrices, theirs):
    images = pictures()
    assert_each_image_matches(augment.warp(images, matrices, SIDE, torch.zeros(())), images, theirs)


def test_resized_crop_agrees_with_torchvision():
    images, box = pictures(), torch.tensor([4, 8, 20, 16])
    ours = augment.warp(images, augment.crop(*(box / SIDE)[:, None].expand(4, 3)), SIDE)
    theirs = tv.resized_crop(images, 8, 4, 16, 20, [SIDE, SIDE], antialias=False)
    # At the box's edge ours sees the real neighbours, where torchvision repeats the edge.
    torch.testing.assert_close(ours[..., 1:-1, 1:-1], theirs[..., 1:-1, 1:-1], atol=2e-5, rtol=0)


def test_cutout_agrees_with_torchvision():
    boxes = [0, 5, 20], [3, 0, 11], [4, 16, 9]
    ours = augment.cutout(pictures(), *map(torch.tensor, boxes))

    def erase(image, left, top, side):
        return tv.erase(image, top, left, side, side, torch.tensor(0.5))

    assert_each_image_matches(ours, pictures(), erase, *boxes)


EVERYTHING = Views(
    flip=True, recolour=True, zoom=1.5, levels=0.5, scratch=0.5, shift=0.1, cutout=0.5
)


@given(
    st.sampled_from(["weak", "strong", "contrastive", "local"]),
    st.sampled_from([1, 3]),
    st.sampled_from([9, 32, 64]),
    st.integers(0, 999),
)
def test_views_stay_in_range_differ_by_image_and_leave_the_input_alone(view, channels, side, seed):
    torch.manual_seed(seed)
    images = pictures(channels, side)[:1].repeat(6, 1, 1, 1)
    before = images.clone()
    views = make_view(images, view, EVERYTHING)
    assert torch.equal(images, before)
    assert views.min() >= -1e-6 and views.max() <= 1 + 1e-6
    assert len(views.flatten(1).unique(dim=0)) == 6


@pytest.mark.parametrize("view", ["weak", "strong", "contrastive"])
@pytest.mark.parametrize("flip", [False, True])
def test_flips_can_be_turned_off(view, flip):
    torch.manual_seed(0)
    ramps = torch.linspace(0.1, 0.9, SIDE).expand(200, 1, SIDE, SIDE)
    views = make_view(ramps, view, Views(flip=flip, tones=0, magnitude=0.2, crop_area=0.5))
    mirrored = (views[..., 8:16].mean((1, 2, 3)) > views[..., 16:24].mean((1, 2, 3))).float().mean()
    assert 0.35 < mirrored < 0.65 if flip else mirrored == 0


@pytest.mark.parametrize(("side", "local"), [(32, 16), (112, 48)])
def test_repeated_views_come_in_order_and_differ(side, local):
    torch.manual_seed(0)
    layout = ImageFormat(size=side, channels=3)
    views = layout.make_views(pictures(side=side), ["contrastive"] * 2 + ["local"] * 2, Views())
    assert [view.shape for view in views] == [(3, 3, n, n) for n in (side, side, local, local)]
    assert not torch.equal(*views[:2]) and not torch.equal(*views[2:])


def test_table_views_scale_with_each_column():
    torch.manual_seed(0)
    rows = torch.randn(2000, 2) * torch.tensor([1.0, 1000.0])
    change = (vectors.make_view(rows, "strong", Views()) - rows).std(0)
    assert change[1] / change[0] == pytest.approx(1000, rel=0.2)
