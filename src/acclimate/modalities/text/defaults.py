"""The encoder, its length and the TF-IDF part for text, where the user leaves them open."""

import numpy as np

from acclimate.data.dataset import Dataset
from acclimate.data.tables import listing
from acclimate.deep import hub
from acclimate.deep.backbones import head_notes
from acclimate.errors import AcclimateError
from acclimate.modalities.base import C, Choices
from acclimate.modalities.text.profile import TextProfile
from acclimate.modalities.text.tokens import ROW_TOKENS
from acclimate.runtime.progress import duration, warn
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget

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
