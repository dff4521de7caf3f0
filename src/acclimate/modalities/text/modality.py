"""Text: a table's columns of free text, .txt files, or a list of strings."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from torch import nn

from acclimate.compute import Budget, ItemCost
from acclimate.console import duration, warn
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool, row_keys
from acclimate.data.options import Reading
from acclimate.data.tables import is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices, Export, Modality, Shown, Traits
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import encode, learn_format, match_columns
from acclimate.modalities.tables.modality import Tables, column_roles, row_cells, without_idle_dates
from acclimate.modalities.text import encoder, sentences
from acclimate.modalities.text import reader as languages
from acclimate.modalities.text import sentences as tokens
from acclimate.modalities.text.encoder import from_tokens
from acclimate.modalities.text.formats import TextFormat, report_empty, texts_of
from acclimate.modalities.text.reader import TextReader, stated_columns, strings, useful_columns
from acclimate.modalities.text.sentences import (
    ROW_TOKENS,
    SentenceModel,
    TokenRows,
    tokenise,
    unpack,
)
from acclimate.models.formats import Architecture
from acclimate.models.model import Encoder
from acclimate.models.networks import hub
from acclimate.models.networks.backbones import Backbone, head_notes
from acclimate.models.networks.network import Network
from acclimate.settings import filled

# What planning needs to know about a task's texts.

SAMPLE, MEASURED = 4000, 500


class TextProfile:
    """Get it with `dataset.once`."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._described: dict[str, sentences.Description] = {}
        self._lengths: dict[str | None, np.ndarray] = {}

    @cached_property
    def _columns(self) -> tuple[list[str], list[str]]:
        source = self.dataset.sources[0]
        if not isinstance(frame := source.content, pd.DataFrame):
            return [], []
        if stated := self.dataset.reading.text_columns:
            return stated_columns(frame, stated, source.name), []
        return useful_columns(frame, source.known_labels, self.dataset.reading.categorical)

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """The shortest first, so that cutting a long body never loses its title."""
        frame = self.dataset.sources[0].content

        def size(name: str) -> int:
            assert isinstance(frame, pd.DataFrame)
            return sum(map(len, strings(frame[name].iloc[:SAMPLE])))

        return tuple(sorted(self._columns[0], key=size))

    @cached_property
    def table(self) -> TableFormat | None:
        """The format of the source's other columns, if any is of use."""
        first = self.dataset.sources[0]
        if not isinstance(first.content, pd.DataFrame):
            return None
        text = (*self._columns[0], *self._columns[1])
        if not (wanted := [name for name in first.content.columns if name not in text]):
            return None
        frames, tables = [], []
        for items in self.dataset.sources:
            if isinstance(items.content, pd.DataFrame):
                names = match_columns(items.content, wanted, items.name)
                frames.append(items.content[list(names.values())].set_axis(wanted, axis=1))
                tables.append(items)
        categorical = [name for name in wanted if is_among(name, self.dataset.reading.categorical)]
        frame = pd.concat(frames)
        table = learn_format(frame, first.name, categorical, may_be_empty=True)
        table = without_idle_dates(table, frame, tables, self.dataset)
        return table.model_copy(update={"ignored": table.ignored + text}) if table.columns else None

    def _sample(self, items: Items, most: int) -> list[str]:
        """By content, so that the order of the items does not matter."""
        chosen = items.select(np.unique(items.keys, return_index=True)[1][:most])
        return [text for text in texts_of(chosen, self.text_columns)[0] if text]

    @cached_property
    def samples(self) -> list[list[str]]:
        """The source's, then the target's if there is one."""
        sources, target = self.dataset.sources, self.dataset.target
        source = [text for items in sources for text in self._sample(items, SAMPLE // len(sources))]
        return [source, self._sample(target, SAMPLE)] if target else [source]

    @cached_property
    def is_english(self) -> bool:
        return all(languages.is_english(sample[:MEASURED]) for sample in self.samples)

    @cached_property
    def languages_differ(self) -> bool:
        return not self.is_english and not languages.share_words(self.samples[0], self.samples[-1])

    @cached_property
    def _learnt_tokenizer(self) -> str:
        return tokens.pack(tokens.learn_tokenizer([t for sample in self.samples for t in sample]))

    def described(self, name: str) -> sentences.Description:
        if name not in self._described:
            self._described[name] = sentences.describe(name)
        return self._described[name]

    def sentence_model(self, name: str) -> SentenceModel:
        return self.described(name).model

    def tokenizer(self, encoder: str | None) -> str:
        """Packed: that of a sentence encoder, or else one learnt from these texts."""
        return self.described(encoder).tokenizer if encoder else self._learnt_tokenizer

    def lengths(self, encoder: str | None) -> np.ndarray:
        """In tokens, of a sample of both domains."""
        if encoder not in self._lengths:
            texts = [text for sample in self.samples for text in sample[:MEASURED]]
            rows = tokens.tokenise(tokens.unpack(self.tokenizer(encoder)), texts)
            self._lengths[encoder] = np.array([len(row) for row in rows] or [0])
        return self._lengths[encoder]


# The encoder, its length and the TF-IDF part for text, where the user leaves them open.

ENGLISH_ENCODER = "intfloat/e5-small-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TFIDF, MLP = "tf-idf", "mlp"
NARROWEST_TFIDF, WIDEST_TFIDF, TFIDF_FOR_EACH_CLASS = 128, 768, 8
"""The leading directions group words that occur together, which carries a source's words over
to the target's. Later ones mostly describe single texts."""
LENGTHS = (512, 256, 128, 96, 64)
LENGTH_SHARE_OF_BUDGET, EMBEDDING_SHARE_OF_BUDGET = 0.4, 0.9
"""Longer texts add less than more texts do, so they get less of the time."""
TRAINING_PASSES = 30
SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE = 2000, 50


def sentence_encoder(choices: Choices) -> str | None:
    return None if choices.backbone in (TFIDF, MLP) else choices.backbone


def choose_recipe(wishes: Choices) -> tuple[str, str]:
    if wishes.backbone == MLP:
        return "balanced-stoc", "mlp has no pretrained weights"
    return "frozen", "fixed features suit text, and need each text to be read only once"


def _flops(texts: TextProfile, name: str, length: int) -> float:
    return texts.sentence_model(name).flops(texts.lengths(name).clip(max=length).mean())


def _least_source(dataset: Dataset) -> int:
    wanted = max(SMALLEST_SOURCE_SAMPLE, SMALLEST_CLASS_SAMPLE * dataset.profile.classes)
    return min(dataset.profile.source_count, wanted)


def _choose_encoder(dataset: Dataset, budget: Budget) -> tuple[str, list[str]]:
    texts = dataset.once(TextProfile)
    name = ENGLISH_ENCODER if texts.is_english else MULTILINGUAL_ENCODER
    try:
        texts.described(name)
        hub.require_weights(name)
    except AcclimateError as error:
        warn(f"Using TF-IDF alone, which is usually less accurate. {error}")
        return TFIDF, []
    if texts.languages_differ:
        return name, ["The domains' languages differ, so a multilingual encoder is used alone."]
    count = dataset.profile.target_count + _least_source(dataset)
    seconds = budget.speed.embedding_seconds(_flops(texts, name, LENGTHS[-1]), count)
    needed = seconds / EMBEDDING_SHARE_OF_BUDGET
    if needed > budget.seconds:
        return TFIDF, [
            f"A sentence encoder is usually more accurate, but would need {duration(needed)} or "
            "more. Allow that with --minutes."
        ]
    return name, [] if texts.is_english else ["Not all is English, so the encoder is multilingual."]


def _fit_to_budget(
    choices: C, dataset: Dataset, budget: Budget, trains: bool
) -> tuple[C, list[str]]:
    texts, profile, name = dataset.once(TextProfile), dataset.profile, str(choices.backbone)
    lengths, room = texts.lengths(name), texts.sentence_model(name).max_tokens
    if choices.max_tokens and choices.max_tokens > room:
        raise AcclimateError(f"{name} reads at most {room} tokens; lower max_tokens.")
    if not choices.max_tokens:
        room = texts.described(name).trained_tokens
    passes = (profile.source_count + profile.target_count) * (TRAINING_PASSES if trains else 1)
    seconds = budget.speed.inference_seconds if trains else budget.speed.embedding_seconds
    for length in [choices.max_tokens] if choices.max_tokens else LENGTHS:
        flops = _flops(texts, name, min(length, room))
        if seconds(flops, passes) <= LENGTH_SHARE_OF_BUDGET * budget.seconds:
            break
    choices, notes = filled(choices, max_tokens=min(length, room)), []
    if cut := np.mean(lengths > min(length, room)):
        notes.append(
            f"Long texts are cut: the encoder reads the first {choices.max_tokens} tokens, and "
            f"about {max(cut, 0.01):.0%} of the texts have more."
        )
    affordable = budget.speed.embeddable(flops, EMBEDDING_SHARE_OF_BUDGET * budget.seconds)
    limit = max(affordable - profile.target_count, _least_source(dataset))
    if not trains and not choices.source_limit and limit < profile.source_count:
        choices = filled(choices, source_limit=limit)
        notes.append(f"To fit the time, {limit:,} of the source's texts are used.")
    return choices, notes


def choose_model(choices: C, dataset: Dataset, budget: Budget, trains: bool) -> tuple[C, list[str]]:
    if choices.image_size:
        raise AcclimateError("--image-size does not apply to text.")
    texts, notes = dataset.once(TextProfile), list[str]()
    if choices.backbone is None and choices.pretrained:
        name, notes = _choose_encoder(dataset, budget)
        choices = filled(choices, backbone=MLP if trains and name == TFIDF else name)
    choices = filled(choices, backbone=MLP if trains else TFIDF)
    width = min(max(NARROWEST_TFIDF, TFIDF_FOR_EACH_CLASS * len(dataset.classes)), WIDEST_TFIDF)
    if encoder := sentence_encoder(choices):
        if choices.pretrained is False:
            raise AcclimateError(
                f"{encoder} is used only with its pretrained weights. To train on text from "
                "scratch, leave out --backbone."
            )
        choices = filled(
            choices, pretrained=True, tfidf_width=0 if texts.languages_differ else width
        )
        choices, compromises = _fit_to_budget(choices, dataset, budget, trains)
        notes += head_notes(encoder, texts.sentence_model(encoder).config) + compromises
    else:
        if choices.tfidf_width == 0:
            raise AcclimateError(f"The backbone {choices.backbone} needs a tfidf_width above 0.")
        if texts.languages_differ:
            warn(
                "The domains share few words, as if their languages differ, and TF-IDF cannot "
                f"bridge that. Expect poor results without --backbone {MULTILINGUAL_ENCODER}."
            )
        choices = choices.model_copy(update={"pretrained": False})
        if choices.backbone == MLP:
            choices = filled(choices, width=256, depth=2)
        choices = filled(choices, tfidf_width=width)
    if choices.tfidf_width and texts.lengths(encoder).max() >= ROW_TOKENS:
        notes.append(f"Very long texts are cut: TF-IDF reads the first {ROW_TOKENS:,} tokens.")
    if texts.table:
        notes.append(f"Free text in {listing(texts.text_columns)} is joined to the other columns.")
    return choices, notes


# Text: a table's columns of free text, .txt files, or a list of strings.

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
        return choose_recipe(wishes)

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        return (choices, []) if has_model else choose_model(choices, dataset, budget, trains)

    def layout(self, choices: Choices, dataset: Dataset) -> TextFormat:
        profile, name = dataset.once(TextProfile), sentence_encoder(choices)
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
        keys = {"tfidf_width", *(("width", "depth") if choices.backbone == MLP else ())}
        return Architecture(
            library="transformers" if sentence_encoder(choices) else "acclimate",
            name=choices.backbone,
            options=choices.model_dump(include=keys),
        )

    def cost(self, architecture: Architecture, layout: TextFormat) -> ItemCost:
        return ItemCost(
            encoder.flops(architecture, layout), FLOPS_PER_TOKEN * layout.typical_tokens
        )

    def habits(self, choices: Choices) -> Traits:
        if sentence_encoder(choices):
            return Traits(tuning_rate=3e-5, large_items=True)
        return Traits(scratch_rate=1e-3, tuning_rate=1e-3)

    def describe(self, choices: Choices) -> str:
        if name := sentence_encoder(choices):
            return f"pretrained {name}{' and TF-IDF' if choices.tfidf_width else ''}"
        return "an MLP over TF-IDF" if choices.backbone == MLP else "TF-IDF"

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
