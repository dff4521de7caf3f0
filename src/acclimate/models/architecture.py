"""An encoder's stored description."""

import re
from typing import Any, Literal

from pydantic import Field

from acclimate.runtime.settings import Settings

VECTOR_ENCODERS = ("mlp", "none")
Pooling = Literal["pooler", "trained", "patches", "class-and-patches"]
"""For transformers' models: their pooler as it is, only what pretraining has trained, the mean of
the patches, or the class token joined to that mean."""
_LOADS = re.compile(r"auto_map|_implementation|checkpoint_path|pretrained_(cfg|backbone)")


class Architecture(Settings):
    """Enough to rebuild an encoder with no download."""

    library: Literal["acclimate", "timm", "transformers"]
    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    small_stem: bool = False
    fixed_size: bool = False
    pooling: Pooling = Field("pooler", repr=False)
    revision: str | None = Field(None, repr=False)
    """The commit on the hub that its first weights came from."""

    @property
    def plain_options(self) -> dict[str, Any]:
        """Without those that make a library load other files or code: a run may be a stranger's."""
        return {key: value for key, value in self.options.items() if not _LOADS.search(key)}


NO_NETWORK = Architecture(library="acclimate", name="none")


def vector_flops(architecture: Architecture, features: int) -> float:
    if architecture.name == "none":
        return 0
    width, depth = architecture.options["width"], architecture.options["depth"]
    return 2.0 * width * (features + (depth - 1) * width)
