"""Families of views for fixed features. Each changes one thing that recordings often differ in."""

from collections.abc import Callable
from dataclasses import replace

import torch

from acclimate.modalities.signals.views import Signals

Family = Callable[[Signals], Signals]


def _gain(signals: Signals) -> Signals:
    return replace(signals, values=signals.values * 2 ** signals.draw(-1, 1))


def _fading(signals: Signals) -> Signals:
    """A clip is scaled to its own peak, so only a gain that changes along it can be heard."""
    progress = (torch.arange(signals.values.shape[2]) / signals.lengths).clamp_max(1)
    return replace(signals, values=signals.values * 4 ** (signals.draw(-1, 1) * progress))


def _warping(signals: Signals) -> Signals:
    return signals.cropped(signals.values.shape[2], least_kept=0.8, zoom=1.15)


def _polarity(signals: Signals) -> Signals:
    """As with swapped leads, or a sensor worn on the other side."""
    return replace(
        signals, values=signals.values * torch.randn_like(signals.values[..., :1]).sign()
    )


def _rotation(signals: Signals) -> Signals:
    return signals.turned(torch.pi / 2)


_SHARED: dict[str, Family] = {
    "filtering": lambda signals: signals.equalised(0.5),
    "noise": lambda signals: signals.noisy(0.5),
    "warping": _warping,
}
OF_SOUND: dict[str, Family] = {
    "gain": _fading,
    **_SHARED,
    "masks": lambda signals: signals.blanked(0.2),
}
OF_SERIES: dict[str, Family] = {"gain": _gain, **_SHARED, "polarity": _polarity}
OF_VECTORS: dict[str, Family] = OF_SERIES | {"rotation": _rotation}
"""For series whose channels are the three axes of one or more sensors."""
