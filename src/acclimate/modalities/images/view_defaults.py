"""How far views of these images may stray, where the user leaves that open."""

from acclimate.modalities.images.profile import SMALL_SIDE, ImageProfile
from acclimate.models.views import Views
from acclimate.runtime.settings import filled

CHARACTER_VIEWS = {
    "zoom": 1.5, "levels": 0.5, "magnitude": 0.5, "tones": 0.15, "scratch": 0.4,
    "crop_area": 0.6, "shift": 0.08, "cutout": 0.3,
}  # fmt: skip
"""Characters lose their identity in a tight crop, but vary in size and stroke."""
PHOTO_VIEWS = {
    "zoom": 1.0, "levels": 0.0, "magnitude": 1.0, "tones": 1.0, "scratch": 0.0,
    "crop_area": 0.14, "shift": 0.125, "cutout": 0.5,
}  # fmt: skip
PAPER_VIEWS = {key: value for key, value in PHOTO_VIEWS.items() if key != "crop_area"}
PAPER_VIEWS |= {"recolour": False, "even_contrast": False}
"""Mirroring and the least crop are still chosen from the data, as both can change its class."""
MILDER_VIEWS = {"magnitude": 0.4, "tones": 0.3, "cutout": 0.4}
"""The small CNN underfits photos under RandAugment's full ranges."""


def with_symmetries(views: Views, images: ImageProfile) -> Views:
    # If the source has no colour, colour cannot be what tells the classes apart.
    recolour = images.source_is_grey and (images.polarity_differs or not images.target_is_grey)
    return filled(views, flip=not images.handed, recolour=recolour)


def with_strengths(views: Views, images: ImageProfile, backbone: str | None) -> Views:
    if images.handed:
        return filled(views, **CHARACTER_VIEWS)
    if backbone == "small-cnn":
        views = filled(views, **MILDER_VIEWS)
    return filled(views, **PHOTO_VIEWS | ({"crop_area": 0.3} if images.side <= SMALL_SIDE else {}))
