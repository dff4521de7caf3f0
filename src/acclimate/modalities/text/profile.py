"""What planning needs to know about a task's texts."""

from functools import cached_property

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.tables import is_among
from acclimate.modalities.tables.columns import TableFormat, learn_format, match_columns
from acclimate.modalities.tables.idle_dates import without_idle_dates
from acclimate.modalities.text import languages, sentences, tokens
from acclimate.modalities.text.columns import stated_columns, strings, useful_columns
from acclimate.modalities.text.sentences import SentenceModel
from acclimate.modalities.text.texts import texts_of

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
