"""Text: a table's columns of free text, .txt files, or a list of strings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import nn

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool
from acclimate.data.prepare import Failures
from acclimate.data.reading_options import Reading
from acclimate.data.tables import listing
from acclimate.deep.backbones import Backbone
from acclimate.deep.network import Network
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices, Export, Modality, Shown
from acclimate.modalities.tables.columns import TableFormat, encode
from acclimate.modalities.tables.modality import Tables
from acclimate.modalities.tables.raw import row_cells
from acclimate.modalities.tables.roles import column_roles
from acclimate.modalities.text import defaults, encoder, sentences
from acclimate.modalities.text.export import from_tokens
from acclimate.modalities.text.layout import TextFormat
from acclimate.modalities.text.profile import TextProfile
from acclimate.modalities.text.reader import TextReader
from acclimate.modalities.text.texts import report_empty, texts_of
from acclimate.modalities.text.tokens import ROW_TOKENS, TokenRows, tokenise, unpack
from acclimate.models.architecture import Architecture
from acclimate.models.encoder import Encoder
from acclimate.runtime.speed import Budget, ItemCost
from acclimate.stages.base import Habits

SKETCH_WIDTH = 512
FLOPS_PER_TOKEN = 50_000


def _other_columns(items: Items, table: TableFormat | None) -> np.ndarray:
    if table is None:
        return np.empty((len(items), 0), np.float32)
    if not isinstance(items.content, pd.DataFrame):
        raise AcclimateError(
            f"Besides text the model needs the columns {listing(table.groups)}, so {items.name} "
            "must be a table."
        )
    return encode(items.content, table, items.name)


def _keys(texts: list[str], columns: np.ndarray) -> np.ndarray:
    return row_keys(pd.DataFrame(columns).assign(text=np.array(texts, object)))


class Text(Modality[TextFormat]):
    reader = TextReader()
    Format = TextFormat

    def load(self, items: Items, layout: TextFormat) -> tuple[Pool, Failures]:
        texts, failures = texts_of(items, layout.text_columns)
        if layout.table is None:  # Beside other columns, an empty text is only a missing value.
            report_empty(items, texts, failures)
        columns = _other_columns(items, layout.table)
        rows = TokenRows(list(tokenise(unpack(layout.tokenizer), texts)), columns)
        return Pool.of(rows, _keys(texts, columns)), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        from sklearn.feature_extraction.text import HashingVectorizer

        profile = dataset.once(TextProfile)
        texts, failures = texts_of(items, profile.text_columns)
        if profile.table is None:
            report_empty(items, texts, failures)
        columns = _other_columns(items, profile.table)
        words = HashingVectorizer(n_features=SKETCH_WIDTH, binary=True, dtype=np.float32)
        rows = np.hstack([words.transform(texts).toarray(), columns])
        return Pool.of(rows, _keys(texts, columns)), failures

    def show(self, items: Items, position: int) -> Shown:
        if isinstance(frame := items.content, pd.DataFrame) and frame.shape[1] > 1:
            return Shown(cells=row_cells(frame, position))
        (text,), failures = texts_of(items.select(np.array([position])), ())
        if failures:
            return Shown(text=f"This text can no longer be read: {failures[0]}.")
        return Shown(text=text or "(empty)")

    def column_layout(self, dataset: Dataset) -> TextFormat:
        profile = dataset.once(TextProfile)
        return TextFormat(tokenizer="", text_columns=profile.text_columns, table=profile.table)

    def raw_columns(
        self, items: Items, layout: TextFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        if layout.table:  # Beside other columns, an empty text is only a missing value.
            return Tables().raw_columns(items, layout.table, positions)
        texts, _ = texts_of(items.select(positions), layout.text_columns)
        is_filled = pd.Categorical.from_codes([0 if text else -1 for text in texts], ["filled"])
        return {" and ".join(layout.text_columns) or "text": pd.Series(is_filled)}

    def columns(self, rows: np.ndarray, layout: TextFormat) -> dict[str, pd.Series]:
        return Tables().columns(rows[:, ROW_TOKENS:], layout.table) if layout.table else {}

    def roles(self, dataset: Dataset) -> dict[str, str]:
        profile = dataset.once(TextProfile)
        others = column_roles(profile.table) if profile.table else {}
        return others | dict.fromkeys(profile.text_columns, "text")

    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        return defaults.choose_recipe(wishes)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        return (
            (choices, []) if has_model else defaults.choose_model(choices, dataset, budget, trains)
        )

    def layout(self, choices: Choices, dataset: Dataset) -> TextFormat:
        profile, name = dataset.once(TextProfile), defaults.sentence_encoder(choices)
        longest = choices.max_tokens or ROW_TOKENS
        length = {"max_tokens": longest}
        return TextFormat(
            tokenizer=profile.tokenizer(name),
            sentences=profile.sentence_model(name).model_copy(update=length) if name else None,
            text_columns=profile.text_columns,
            table=profile.table,
            typical_tokens=round(profile.lengths(name).clip(max=longest).mean(), 1),
        )

    def architecture(self, choices: Choices) -> Architecture:
        assert choices.backbone, "the recipe is not resolved"
        keys = {"tfidf_width", *(("width", "depth") if choices.backbone == defaults.MLP else ())}
        return Architecture(
            library="transformers" if defaults.sentence_encoder(choices) else "acclimate",
            name=choices.backbone,
            options=choices.model_dump(include=keys),
        )

    def cost(self, architecture: Architecture, layout: TextFormat) -> ItemCost:
        return ItemCost(
            encoder.flops(architecture, layout), FLOPS_PER_TOKEN * layout.typical_tokens
        )

    def habits(self, choices: Choices) -> Habits:
        if defaults.sentence_encoder(choices):
            return Habits(tuning_rate=3e-5, large_items=True)
        return Habits(scratch_rate=1e-3, tuning_rate=1e-3)

    def describe(self, choices: Choices) -> str:
        if name := defaults.sentence_encoder(choices):
            return f"pretrained {name}{' and TF-IDF' if choices.tfidf_width else ''}"
        return "an MLP over TF-IDF" if choices.backbone == defaults.MLP else "TF-IDF"

    def build_encoder(self, architecture: Architecture, layout: TextFormat) -> nn.Module:
        network = sentences.build(architecture.name, layout.sentences) if layout.sentences else None
        return encoder.TextEncoder(architecture, layout, network)

    def load_encoder(self, name: str, architecture: Architecture, layout: TextFormat) -> Backbone:
        assert layout.sentences
        network, revision = sentences.load_pretrained(name, layout.sentences)
        joined = encoder.TextEncoder(architecture, layout, network)
        return Backbone(architecture, joined, revision=revision)

    def embed_texts(self, pretrained: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        layout = pretrained.layout
        assert isinstance(layout, TextFormat)
        if layout.sentences is None:
            return None
        columns = np.zeros((len(texts), layout.column_width), np.float32)
        rows = TokenRows(list(tokenise(unpack(layout.tokenizer), texts)), columns)
        vectors = pretrained.embed(
            Pool.of(rows, _keys(list(texts), columns)), "Embedding the classes"
        )
        # Only the sentence embedding knows what words mean.
        vectors[:, layout.sentences.width :] = 0
        return vectors

    def example(self, layout: TextFormat, reading: Reading) -> pd.DataFrame:
        texts = dict.fromkeys(layout.text_columns or ["text"], "An example of a text.")
        return pd.DataFrame([{**texts, **(layout.table.usual_row() if layout.table else {})}])

    def export(self, model: Network, layout: TextFormat, rows: np.ndarray) -> Export:
        return from_tokens(model, layout, rows)
