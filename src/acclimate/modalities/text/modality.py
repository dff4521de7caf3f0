"""Text: choosing its columns and its encoder, and loading it."""

from contextlib import suppress
from functools import cache
from itertools import chain

import numpy as np
import pandas as pd

from acclimate.console import duration, warn
from acclimate.data.dataset import Dataset
from acclimate.data.items import Failures, Items, Pool
from acclimate.data.options import Reading
from acclimate.data.tables import listing, named_column
from acclimate.errors import AcclimateError
from acclimate.modalities import pretrained
from acclimate.modalities.base import C, Choices, Modality, NamedColumns, Planner, Traits
from acclimate.modalities.tables.encoding import encode
from acclimate.modalities.tables.learning import sources_format
from acclimate.modalities.tables.modality import TableColumns, column_roles
from acclimate.modalities.text import reader, sentences
from acclimate.modalities.text.encoders import FITTED_TEXTS, TextEncoders, TextFormat, text_keys
from acclimate.modalities.text.reader import ROW_TOKENS, texts_of
from acclimate.models.formats import Architecture
from acclimate.models.networks import hub
from acclimate.models.networks.hardware import Budget
from acclimate.settings import filled

# The columns


def source_columns(dataset: Dataset) -> TextFormat:
    """Return a format, without a tokenizer, that says which columns are text and what the rest are.

    The shortest text column comes first, so that cutting a long body never loses its title.
    """
    source, reading = dataset.first, dataset.reading
    if not isinstance(frame := source.content, pd.DataFrame):
        return TextFormat(tokenizer="")
    if names := reading.text_columns:
        stated = (named_column(frame, name, source.name, "--text-column") for name in names)
        texts, useless = list(dict.fromkeys(stated)), list[str]()
    else:
        texts, useless = reader.useful_columns(frame, source.known_labels, reading.categorical)
    table, worded = None, (*texts, *useless)
    if others := [name for name in frame.columns if name not in worded]:
        learnt = sources_format(dataset, others)
        if learnt.columns:
            table = learnt.model_copy(update={"ignored": learnt.ignored + worded})
    texts.sort(key=lambda name: sum(map(len, reader.strings(frame[name].head(FITTED_TEXTS)))))
    return TextFormat(tokenizer="", text_columns=tuple(texts), table=table)


class TextColumns(NamedColumns[TextFormat]):
    def layout(self, dataset: Dataset) -> TextFormat:
        return dataset.once(source_columns)

    def roles(self, dataset: Dataset) -> dict[str, str]:
        layout = self.layout(dataset)
        others = column_roles(layout.table) if layout.table else {}
        return others | dict.fromkeys(layout.text_columns, "text")

    def values(
        self, items: Items, layout: TextFormat, positions: np.ndarray
    ) -> dict[str, pd.Series]:
        if layout.table:  # Beside other columns, an empty text is only a missing value.
            return TableColumns().values(items, layout.table, positions)
        texts, _ = texts_of(items.select(positions), layout.text_columns)
        is_filled = pd.Categorical.from_codes([0 if text else -1 for text in texts], ["filled"])
        return {" and ".join(layout.text_columns) or "text": pd.Series(is_filled)}

    def from_rows(self, rows: np.ndarray, layout: TextFormat) -> dict[str, pd.Series]:
        return TableColumns().from_rows(rows[:, ROW_TOKENS:], layout.table) if layout.table else {}


# Planning

ENGLISH_ENCODER, LARGER_ENCODER = "intfloat/e5-small-v2", "intfloat/e5-base-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TFIDF, MLP = "tf-idf", "mlp"
NARROWEST_TFIDF, WIDEST_TFIDF, TFIDF_FOR_EACH_CLASS = 128, 768, 8
"""The first SVD directions group words that occur together, which links the source's words to the
target's. Later directions mostly describe single texts, so few are kept."""
LENGTHS = (512, 256, 128, 96, 64)
LENGTH_SHARE_OF_BUDGET, COUNT_SHARE_OF_BUDGET = 0.4, 0.9
"""Reading more texts helps more than reading more of each, so it may use more of the time."""
FEWEST_SOURCE_TEXTS = 2000
"""At least this many are used, however short the time. On product reviews, half as many lose up to
one point of accuracy."""
TRAINING_PASSES = 30


class TextProfile:
    """A sample of both domains' texts, and what it shows. Get it with `dataset.once`."""

    def __init__(self, dataset: Dataset) -> None:
        def sample(items: Items, most: int) -> list[str]:
            distinct = items.select(np.unique(items.keys, return_index=True)[1][:most])
            texts, _ = texts_of(distinct, dataset.once(source_columns).text_columns)
            return [text for text in texts if text]

        sources = dataset.sources or [dataset.first]
        most = FITTED_TEXTS // len(sources)
        source = [text for items in sources for text in sample(items, most)]
        domains = [source, sample(dataset.target, FITTED_TEXTS)] if dataset.target else [source]
        measured = [texts[: pretrained.MEASURED_ITEMS] for texts in domains]
        self.is_english = all(map(reader.is_english, measured))
        self.languages_differ = not (self.is_english or reader.share_words(source, domains[-1]))
        self._sampled, self._measured = list(chain(*domains)), list(chain(*measured))
        self.described, self.lengths = cache(sentences.describe), cache(self._lengths)
        self.tokenizer = cache(self._tokenizer)

    def _tokenizer(self, name: str | None) -> str:
        """Return the packed tokenizer of a sentence encoder, or else learn one from the texts."""
        return self.described(name).tokenizer if name else sentences.learn_tokenizer(self._sampled)

    def _lengths(self, name: str | None) -> np.ndarray:
        """Return how many tokens each measured text has."""
        tokens = sentences.tokenise(self.tokenizer(name), self._measured)
        return np.array([len(text) for text in tokens] or [0])

    def flops(self, encoder: str, length: int) -> float:
        """Estimate the operations for a typical text, when texts are cut at `length` tokens."""
        return self.described(encoder).model.flops(self.lengths(encoder).clip(max=length).mean())


def _sentence_encoder(choices: Choices) -> str | None:
    """Return the name of the chosen sentence encoder, or None if there is only TF-IDF."""
    return None if choices.backbone in (TFIDF, MLP) else choices.backbone


def _affords_larger(dataset: Dataset, budget: Budget) -> bool:
    """Return whether the larger English encoder is available and has time for every text."""
    texts, profile = dataset.once(TextProfile), dataset.profile
    with suppress(AcclimateError):
        flops = texts.flops(LARGER_ENCODER, LENGTHS[0])
        seconds = budget.speed.embedding_seconds(flops, profile.source_count + profile.target_count)
        if seconds <= LENGTH_SHARE_OF_BUDGET * budget.seconds:
            hub.require_weights(LARGER_ENCODER)
            return True
    return False


def _choose_encoder(dataset: Dataset, budget: Budget, trains: bool) -> tuple[str | None, list[str]]:
    """Return the encoder for these languages, or None if it is missing or too slow, and notes."""
    texts = dataset.once(TextProfile)
    if texts.is_english and not trains and _affords_larger(dataset, budget):
        return LARGER_ENCODER, [f"For a quicker, smaller model, pass --backbone {ENGLISH_ENCODER}."]
    name = ENGLISH_ENCODER if texts.is_english else MULTILINGUAL_ENCODER
    try:
        texts.described(name)
        hub.require_weights(name)
    except AcclimateError as error:
        warn(f"Using TF-IDF alone, which is usually less accurate. {error}")
        return None, []
    if texts.languages_differ:
        return name, ["Source and target languages differ, so only a multilingual encoder is used."]
    count = pretrained.fewest_items(dataset, FEWEST_SOURCE_TEXTS)
    seconds = budget.speed.embedding_seconds(texts.flops(name, LENGTHS[-1]), count)
    needed = seconds / COUNT_SHARE_OF_BUDGET
    if needed > budget.seconds:
        return None, [
            f"A sentence encoder is usually more accurate, but would need {duration(needed)} or "
            "more. To use one, allow that much time with --minutes."
        ]
    note = "Not all texts are English, so a multilingual encoder is used."
    return name, [] if texts.is_english else [note]


def _fit_to_budget(
    choices: C, dataset: Dataset, budget: Budget, trains: bool
) -> tuple[C, list[str]]:
    """Fill in how much of each text, and of the source, a sentence encoder reads."""
    texts, profile, name = dataset.once(TextProfile), dataset.profile, str(choices.backbone)
    described = texts.described(name)
    if (choices.max_tokens or 0) > (room := described.model.max_tokens):
        raise AcclimateError(f"{name} reads at most {room} tokens. Set a lower max_tokens.")
    passes = (profile.source_count + profile.target_count) * (TRAINING_PASSES if trains else 1)
    seconds = budget.speed.inference_seconds if trains else budget.speed.embedding_seconds
    for longest in LENGTHS:
        length = choices.max_tokens or min(longest, described.trained_tokens)
        if seconds(texts.flops(name, length), passes) <= LENGTH_SHARE_OF_BUDGET * budget.seconds:
            break
    choices = filled(choices, max_tokens=length)
    notes = hub.head_notes(name, described.model.config)
    if cut := np.mean(texts.lengths(name) > length):
        notes.append(
            f"Long texts are cut: the encoder reads the first {length} tokens, and "
            f"about {max(cut, 0.01):.0%} of the texts have more."
        )
    if trains or choices.source_limit:
        return choices, notes
    flops, fewest = texts.flops(name, length), pretrained.fewest_items(dataset, FEWEST_SOURCE_TEXTS)
    affordable = budget.speed.embeddable(flops, COUNT_SHARE_OF_BUDGET * budget.seconds)
    limit, limit_notes = pretrained.source_limit(dataset, max(affordable, fewest), "texts")
    return filled(choices, source_limit=limit), notes + limit_notes


class TextPlanner(Planner[TextFormat]):
    called, fixed_backbone, trained_backbone = "text", TFIDF, MLP
    why_frozen = "fixed features work well for text, and each text is read only once"

    def choose_model(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool
    ) -> tuple[C, list[str]]:
        texts, columns = dataset.once(TextProfile), dataset.once(source_columns)
        is_open = choices.pretrained and not choices.backbone
        name, notes = _choose_encoder(dataset, budget, trains) if is_open else (None, [])
        choices = self.with_backbone(filled(choices, backbone=name), trains)
        width = min(max(NARROWEST_TFIDF, TFIDF_FOR_EACH_CLASS * len(dataset.classes)), WIDEST_TFIDF)
        if encoder := _sentence_encoder(choices):
            if not choices.pretrained:
                raise AcclimateError(
                    f"{encoder} is used only with its pretrained weights. To train on text from "
                    "scratch, leave out --backbone."
                )
            choices, compromises = _fit_to_budget(choices, dataset, budget, trains)
            notes += compromises
        elif choices.tfidf_width == 0:
            raise AcclimateError(f"The backbone {choices.backbone} needs a tfidf_width above 0.")
        elif texts.languages_differ:
            warn(
                "The source and target share few words, so they may be in different languages. "
                f"TF-IDF then gives poor results. Pass --backbone {MULTILINGUAL_ENCODER}."
            )
        choices = filled(choices, tfidf_width=0 if encoder and texts.languages_differ else width)
        if choices.backbone == MLP:
            choices = filled(choices, width=256, depth=2)
        if choices.tfidf_width and texts.lengths(encoder).max() >= ROW_TOKENS:
            notes.append(f"Very long texts are cut: TF-IDF reads the first {ROW_TOKENS:,} tokens.")
        if columns.table:
            names = listing(columns.text_columns)
            notes.append(f"The free text in {names} is used together with the other columns.")
        return choices, notes

    def layout(self, choices: Choices, dataset: Dataset) -> TextFormat:
        texts, name = dataset.once(TextProfile), _sentence_encoder(choices)
        longest = choices.max_tokens or ROW_TOKENS
        typical = float(round(texts.lengths(name).clip(max=longest).mean(), 1))
        keys = {"tokenizer": texts.tokenizer(name), "typical_tokens": typical}
        if name:
            model = texts.described(name).model
            keys["sentences"] = model.model_copy(update={"max_tokens": longest})
        return dataset.once(source_columns).model_copy(update=keys)

    def architecture(self, choices: Choices) -> Architecture:
        built_in = super().architecture(choices)
        library = "transformers" if _sentence_encoder(choices) else "acclimate"
        options = built_in.options | {"tfidf_width": choices.tfidf_width}
        return built_in.model_copy(update={"library": library, "options": options})

    def traits(self, choices: Choices) -> Traits:
        if name := _sentence_encoder(choices):
            description = f"pretrained {name}{' and TF-IDF' if choices.tfidf_width else ''}"
            scale = 100 if sentences.is_e5(name) else 20
            return Traits(description, tuning_rate=3e-5, large_items=True, name_scale=scale)
        description = "an MLP over TF-IDF" if choices.backbone == MLP else "TF-IDF"
        return Traits(description, scratch_rate=1e-3, tuning_rate=1e-3)


# Loading

SKETCH_WIDTH = 512


def _texts_and_columns(items: Items, layout: TextFormat) -> tuple[list[str], np.ndarray, Failures]:
    """Return each item's text, its other columns as features, and the files that fail.

    Empty texts are kept, so that there is a result for each of the user's rows. If the table has
    other columns, an empty text is an ordinary missing value and causes no warning.
    """
    texts, failures = texts_of(items, layout.text_columns)
    if layout.table:
        if not isinstance(items.content, pd.DataFrame):
            raise AcclimateError(
                f"Besides text the model needs the columns {listing(layout.table.groups)}, so "
                f"{items.name} must be a table."
            )
        return texts, encode(items.content, layout.table, items.name), failures
    empty = [place for place, text in enumerate(texts) if not text and place not in failures]
    if len(empty) == len(texts):
        raise AcclimateError(f"Every text in {items.name} is empty: ids {listing(items.ids)}.")
    if empty:
        warn(
            f"{len(empty)} of {len(items)} texts in {items.name} are empty: ids "
            f"{listing(items.ids[empty], 10)}. They are kept, but any prediction for them is only "
            "a guess."
        )
    return texts, np.empty((len(items), 0), np.float32), failures


class Text(Modality[TextFormat]):
    reader = reader.TextReader()
    Format = TextFormat
    planner = TextPlanner()
    encoders = TextEncoders()
    named_columns = TextColumns()

    def load(self, items: Items, layout: TextFormat) -> tuple[Pool, Failures]:
        texts, columns, failures = _texts_and_columns(items, layout)
        return layout.pool(texts, columns), failures

    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        from sklearn.feature_extraction.text import HashingVectorizer

        texts, columns, failures = _texts_and_columns(items, dataset.once(source_columns))
        words = HashingVectorizer(n_features=SKETCH_WIDTH, binary=True, dtype=np.float32)
        rows = np.hstack([words.transform(texts).toarray(), columns])
        return Pool.of(rows, text_keys(texts, columns)), failures

    def example(self, layout: TextFormat, reading: Reading) -> pd.DataFrame:
        texts = dict.fromkeys(layout.text_columns or ["text"], "An example of a text.")
        return pd.DataFrame([{**texts, **(layout.table.usual_row() if layout.table else {})}])
