"""Images: folders, manifests, arrays, lists and tables of pictures."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from PIL import Image
from torch import nn

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool, blocks
from acclimate.data.prepare import Failures
from acclimate.data.reading_options import Reading
from acclimate.deep.backbones import Backbone
from acclimate.deep.network import Network
from acclimate.modalities.base import C, Choices, Export, Modality, Shown
from acclimate.modalities.images import backbones, decoding, defaults, image_text
from acclimate.modalities.images.export import from_pixels
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.pixels import BLOCK, decode_block, load_pixels
from acclimate.modalities.images.profile import ImageProfile, white_levels
from acclimate.modalities.images.reader import ImageReader
from acclimate.modalities.images.view_defaults import PAPER_VIEWS, with_strengths, with_symmetries
from acclimate.models.architecture import Architecture
from acclimate.models.encoder import Encoder
from acclimate.runtime.speed import Budget, ItemCost
from acclimate.stages.base import Habits

FLOPS_PER_PIXEL = 3000
SKETCH = ImageFormat(size=16, channels=3)
SMALL_CNN_KEYS = {"width", "depth", "even_contrast", "grid_features"}


class Images(Modality[ImageFormat]):
    reader = ImageReader()
    paper_views = PAPER_VIEWS
    Format = ImageFormat

    def load(self, items: Items, layout: ImageFormat) -> tuple[Pool, Failures]:
        pixels, failures = load_pixels(items, layout)
        return Pool.of(pixels, items.keys), failures

    def stream(
        self, items: Items, layout: ImageFormat
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        for index in blocks(len(items), BLOCK):
            yield index, *decode_block(items, index, layout)

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Keyed by what the images show rather than by their files' bytes."""
        pixels, failures = load_pixels(items, SKETCH)
        rows = pixels[np.arange(len(items))].reshape(len(items), -1)
        return Pool.of(rows, row_keys(pd.DataFrame(rows.view(np.uint64)))), failures

    def show(self, items: Items, position: int) -> Shown:
        try:
            return Shown(picture=decoding.decode(items.content[position]))
        except decoding.UnreadableImage as error:
            return Shown(text=f"This image can no longer be read: {error}.")

    def show_row(self, row: np.ndarray, layout: ImageFormat) -> Shown:
        return Shown(picture=row)

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        return defaults.choose_recipe(wishes, dataset, budget)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        images = dataset.once(ImageProfile)
        notes: list[str] = []
        if trains:  # First, because the small CNN's shape depends on them.
            choices = choices.model_copy(update={"views": with_symmetries(choices.views, images)})
        if not has_model:
            choices, notes = defaults.choose_model(choices, dataset, budget, trains)
        if trains:
            views = with_strengths(choices.views, images, choices.backbone)
            choices = choices.model_copy(update={"views": views})
        if choices.views.flip is False and images.handed:
            notes.append("Images are not mirrored: mirror images do not look like this data.")
        return choices, notes

    def layout(self, choices: Choices, dataset: Dataset) -> ImageFormat:
        assert choices.backbone and choices.image_size and choices.channels, "not resolved"
        height, width = backbones.describe(choices.backbone).required_size or (1, 1)
        return ImageFormat(
            size=choices.image_size,
            channels=choices.channels,
            whites=dataset.once(white_levels),
            aspect=width / height,
        )

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        described = backbones.describe(choices.backbone).architecture
        keys = SMALL_CNN_KEYS if choices.backbone == backbones.SMALL_CNN else set()
        options = described.options | choices.model_dump(include=keys, exclude_none=True)
        changes = {"small_stem": bool(choices.small_stem), "options": options}
        return described.model_copy(update=changes)

    def cost(self, architecture: Architecture, layout: ImageFormat) -> ItemCost:
        flops = backbones.forward_flops(architecture, layout.network_shape)
        return ItemCost(flops, FLOPS_PER_PIXEL * layout.size**2)

    def can_tune(self, choices: Choices) -> bool:
        """An encoder can use the class names only while it stays as it is."""
        return not image_text.reads_text(self.architecture(choices))

    def habits(self, choices: Choices) -> Habits:
        size, built_in = choices.image_size or 0, choices.backbone == backbones.SMALL_CNN
        convolutional = "net" in str(choices.backbone).rpartition("/")[2]
        return Habits(
            scratch_rate=1e-2 if built_in else 3e-3,
            tuning_rate=2e-3 if built_in else 2e-4 if convolutional else 1e-5,
            large_items=size > 64,
            local_crops=6 if size >= 64 else 2 * (size >= 32),
            # The paper's l2 radius of 1 at 224 px, and near the customary 0.5 at 32 px.
            attack_radii={"l2": round((size / 224) ** 0.5, 2), "linf": 2 / 255},
        )

    def describe(self, choices: Choices) -> str:
        origin = "pretrained " if choices.pretrained else ""
        return f"{origin}{choices.backbone} at {choices.image_size} px"

    def build_encoder(self, architecture: Architecture, layout: ImageFormat) -> nn.Module:
        return backbones.build(architecture, layout.network_shape)

    def load_encoder(self, name: str, architecture: Architecture, layout: ImageFormat) -> Backbone:
        return backbones.load_pretrained(name, architecture, layout.network_shape)

    def embed_texts(self, pretrained: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        if not image_text.reads_text(pretrained.architecture):
            return None
        return image_text.embed_texts(pretrained.architecture, texts)

    def example(self, layout: ImageFormat, reading: Reading) -> pd.DataFrame:
        Image.linear_gradient("L").resize((16, 16)).save(file := io.BytesIO(), "PNG")
        return pd.DataFrame({"image": [file.getvalue()]})

    def export(self, model: Network, layout: ImageFormat, rows: np.ndarray) -> Export:
        return from_pixels(model, layout, rows)
