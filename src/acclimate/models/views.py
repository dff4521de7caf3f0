"""The views that methods ask for by name. Each kind of data makes them in its own way."""

from typing import Literal

from pydantic import Field

from acclimate.runtime.settings import Settings

View = Literal["plain", "weak", "strong", "contrastive", "local"]


class Views(Settings):
    """How far views may stray. Keys left unset are chosen from the data."""

    flip: bool | None = None
    recolour: bool | None = None
    zoom: float | None = Field(None, ge=1, le=3)
    crop_area: float | None = Field(None, gt=0, le=1)
    shift: float | None = Field(None, ge=0, le=0.5)
    levels: float | None = Field(None, ge=0, le=0.6)
    magnitude: float | None = Field(None, ge=0, le=1)
    tones: float | None = Field(None, ge=0, le=1)
    scratch: float | None = Field(None, ge=0, le=1)
    jitter: float = Field(0.5, ge=0, le=1.25)
    cutout: float | None = Field(None, ge=0, le=1)
    swap: float = Field(0.2, ge=0, le=1)
    noise: float = Field(0.2, ge=0)
    shrink: float = Field(0, ge=0, le=1)
