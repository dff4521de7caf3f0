"""The user's network as a `Model`, with the classes and the preprocessing that it was trained on.

Neither is ever guessed. They come from the network's config, or else from the user.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.labels import class_name
from acclimate.data.options import Reading
from acclimate.data.roles import check_stated_columns
from acclimate.data.tables import find_column, listing, named_column
from acclimate.errors import AcclimateError
from acclimate.modalities import checkpoints
from acclimate.modalities.checkpoints import Opened
from acclimate.modalities.images import framing
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.pretrained import MEASURED_ITEMS
from acclimate.modalities.reading import modality_of, read, read_dataset
from acclimate.modalities.text import sentences
from acclimate.modalities.text.encoders import TextFormat
from acclimate.modalities.text.reader import free_text_columns, texts_of
from acclimate.models.formats import Architecture, InputFormat
from acclimate.models.model import Model
from acclimate.models.networks import hardware, hub
from acclimate.models.networks.embedder import NetworkEncoder
from acclimate.models.networks.network import Network
from acclimate.models.networks.tracing import trace
from acclimate.models.networks.trunk import Trunk, find_head
from acclimate.models.tasks.classification import Classification

TRIAL_ITEMS, TRIAL_TOKENS = 3, 7


@dataclass(frozen=True)
class UserNetwork:
    model: Model
    files: Mapping[str, bytes]
    """Its config and preprocessing, which the run keeps in order to give them back."""

    def read(
        self, sources: list[Input], target: Input | None, reading: Reading, groups: Any
    ) -> Dataset:
        """Read a run's inputs as the network's kind of data. A lone input is the target."""
        kind = self.model.layout.kind
        if target is None:
            if len(sources) != 1:
                raise AcclimateError("--network needs a TARGET: the unlabelled data to adapt to.")
            sources, target = [], sources[0]
        if sources:
            return self.matched(read_dataset(sources, target, None, reading, kind, groups=groups))
        items = read(target, labelled=False, reading=reading, like=kind)
        check_stated_columns(reading, items, items)
        return self.matched(Dataset((), items, reading=reading, task=self.model.task))

    def matched(self, dataset: Dataset) -> Dataset:
        """Return the data with the network's classes, after checking them against the source's.

        For text, this also records the data's text columns in the model's format, which was made
        before any data had been read.
        """
        model, layout = self.model, self.model.layout
        sources = tuple(_with_classes(items, model.classes) for items in dataset.sources)
        found = {name for items in sources for name in items.known_labels}
        if sources and found != set(model.classes):
            raise AcclimateError(
                f"The network has the {len(model.classes)} classes {listing(model.classes, 10)}, "
                f"but the source has the {len(found)} classes {listing(sorted(found), 10)}. They "
                "must be the same. If only the names differ, rename the network's classes with "
                "--classes, in the order of its outputs. If the source lacks a class, leave the "
                "source out."
            )
        dataset = replace(dataset, sources=sources, task=model.task)
        if not isinstance(layout, TextFormat):
            return dataset
        assert layout.sentences and isinstance(model.encoder, NetworkEncoder)
        stated = layout.text_columns or dataset.reading.text_columns
        columns, sample = _text_columns(dataset.first, stated), dataset.sampled(MEASURED_ITEMS)
        texts = [text for one in sample.by_role.values() for text in texts_of(one, columns)[0]]
        lengths = np.array([len(one) for one in sentences.tokenise(layout.tokenizer, texts)])
        typical = float(lengths.clip(max=layout.sentences.max_tokens).mean().round(1))
        layout = layout.model_copy(update={"text_columns": columns, "typical_tokens": typical})
        model.encoder.layout = model.encoder.network.layout = layout
        reading = dataset.reading.model_copy(update={"text_columns": columns})
        return replace(dataset, reading=reading)


def _with_classes(items: Items, classes: Sequence[str]) -> Items:
    """Replace labels 0, 1, 2 and so on by the names of the network's outputs with those numbers."""
    names = {str(place): name for place, name in enumerate(classes)}
    if set(items.known_labels) <= set(classes) or not set(items.known_labels) <= set(names):
        return items
    return replace(items, labels=np.array([names[one] for one in items.known_labels], object))


def _text_columns(items: Items, stated: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that the network reads: the stated ones, or else the only text column."""
    if not isinstance(frame := items.content, pd.DataFrame):
        return ()
    if stated:
        return tuple(named_column(frame, name, items.name, "--text-column") for name in stated)
    if named := find_column(frame, "text"):
        return (named,)
    found = list(frame.columns) if frame.shape[1] == 1 else free_text_columns(frame)
    if len(found) != 1:
        raise AcclimateError(f"Use --text-column to say which column of {items.name} has the text.")
    return tuple(found)


def read_network(
    given: Any,
    backbone: str | None = None,
    classes: str | Sequence[Any] | None = None,
    image_size: int | None = None,
    normalise: str | None = None,
    transform: Any = None,
) -> UserNetwork:
    """Open a network, try it on a batch, and refuse it if anything about it is unknown or wrong."""
    if not isinstance(given, str | Path | nn.Module):
        raise AcclimateError(
            f"network= takes a path, a hub name or an nn.Module, not a {type(given).__name__}."
        )
    listed = classes.split(",") if isinstance(classes, str) else classes
    stated = [] if listed is None else list(map(class_name, listed))
    with hardware.seeded():  # Building draws random weights.
        opened = checkpoints.open_classifier(given, backbone, len(stated) or 2, image_size)
    title = type(given).__name__ if isinstance(given, nn.Module) else str(given)
    transform = opened.transform if transform is None else transform
    is_tokenizer = hasattr(transform, "backend_tokenizer")
    if is_tokenizer or checkpoints.reads_text(opened.architecture.options):
        if image_size or normalise:
            raise AcclimateError("--image-size and --normalise do not apply to text.")
        model = _as_model(opened, _text_format(opened, transform, title), stated, title)
        return UserNetwork(model, opened.files | checkpoints.saved_files(transform))

    layout, statistics = _image_format(opened.module, transform, image_size, normalise, title)
    model = _as_model(opened, layout, stated, title, statistics)
    assert layout.framing
    is_in_files = transform is opened.transform or hasattr(transform, "save_pretrained")
    changed = (layout.framing, statistics) if image_size or normalise or not is_in_files else None
    files = opened.files | checkpoints.saved_files(transform)
    return UserNetwork(model, files | checkpoints.changed_files(opened, model.classes, changed))


def _as_model(
    opened: Opened, layout: InputFormat, classes: list[str], title: str, statistics: Any = ()
) -> Model:
    """Try the classifier on a batch, and split it into an encoder and a head.

    `statistics` are the mean and the deviation with which images are normalised.
    """
    module, architecture, inputs = opened.module.eval(), opened.architecture, _trial_inputs(layout)
    if architecture.options.get("problem_type") in ("regression", "multi_label_classification"):
        raise AcclimateError(
            f"{title} must predict one class per item, not numbers or several labels."
        )
    head, outputs = find_head(module, inputs, title)
    names = _checked_classes(classes or list(map(class_name, opened.classes or ())), outputs, title)
    options = architecture.options
    if architecture.library == "transformers":
        options = options | {"id2label": dict(enumerate(names[-outputs:])), "label2id": None}
    elif architecture.library == "traced":
        if isinstance(layout, TextFormat) and layout.sentences:
            longest = _trial_inputs(layout, layout.sentences.max_tokens)
            find_head(module, longest, f"{title}, with texts as long as model_max_length allows,")
        options = trace(Trunk(module, head), inputs, title)
        hardware.keep_memory_layout(module)
    checkpoint = opened.checkpoint.model_copy(update={"head": head, "outputs": outputs})
    architecture = architecture.model_copy(update={"checkpoint": checkpoint, "options": options})
    trunk = build_trunk(architecture, layout, module)
    with hardware.seeded():
        network = Network(layout, architecture, trunk, names)
    for buffer, values in zip((network.mean, network.deviation), statistics, strict=False):
        buffer.copy_(torch.tensor(values).view(-1, 1, 1))
    network.item_cost = partial(modality_of(layout.kind).encoders.cost, architecture, layout)
    hardware.place(network, hardware.pick_device())
    return Model(NetworkEncoder(network), trunk.linear_head(outputs), Classification(names))


def build_trunk(
    architecture: Architecture, layout: InputFormat, module: nn.Module | None = None
) -> Trunk:
    """Return the encoder of the user's `module`, or else one to load stored weights into."""
    assert architecture.checkpoint
    markers = None
    if isinstance(layout, TextFormat) and layout.sentences:
        markers = sentences.Markers(layout.sentences, architecture.options.get("pad_token_id") or 0)
    whole = checkpoints.build(architecture) if module is None else module
    trunk = Trunk(whole, architecture.checkpoint.head, markers)
    if architecture.library == "transformers":
        nn.Module.register_load_state_dict_pre_hook(trunk, hub.rename_stored_weights)
    return trunk


def _checked_classes(names: list[str], outputs: int, title: str) -> tuple[str, ...]:
    if not names:
        raise AcclimateError(
            f"{title} does not name its classes. Give them with --classes A,B,..., in the order of "
            "its outputs. torchvision's ImageFolder puts them in alphabetical order."
        )
    if len(names) != max(2, outputs):
        raise AcclimateError(
            f"The head of {title} has {outputs} outputs, but {len(names)} classes are named: "
            f"{listing(names, 10)}. --classes must name each output, in order."
        )
    if len(set(names)) < len(names) or not all(names):
        raise AcclimateError("Each class needs a name of its own. Give the names with --classes.")
    return tuple(names)


def _trial_inputs(layout: InputFormat, length: int = TRIAL_TOKENS) -> tuple[torch.Tensor, ...]:
    """Return a small random batch, with which the user's module is tried and traced."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(layout, ImageFormat):
        height, width, channels = layout.network_shape
        return (torch.randn(TRIAL_ITEMS, channels, height, width, generator=generator),)
    assert isinstance(layout, TextFormat) and layout.sentences
    tokens = torch.randint(1, 9, (TRIAL_ITEMS, length), generator=generator)
    tokens[0, -2:] = 0  # A trace might otherwise leave out the handling of padding.
    return tuple(sentences.Markers(layout.sentences)(tokens))


def _image_format(
    module: nn.Module, transform: Any, size: int | None, normalise: str | None, title: str
) -> tuple[ImageFormat, framing.Statistics]:
    """Return how images are prepared. The user's options come before any transform."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    stated = framing.stated_statistics(normalise) if normalise else None
    channels = 1 if first and first.in_channels == 1 else 3
    if size and not 8 <= size <= 2048:
        raise AcclimateError(f"--image-size must be from 8 to 2048, not {size}.")
    if size and stated:
        frame, statistics = framing.Framing(height=size, width=size, is_grey=channels == 1), stated
    elif transform is None:
        options = {"--image-size N": size, "--normalise imagenet, half or none": stated}
        missing = " and ".join(name for name in options if not options[name])
        raise AcclimateError(
            f"{title} does not say how its images were prepared, and a guess could give wrong "
            f"predictions. Give {missing}. In Python you can instead pass the transform that you "
            "evaluate it with, as transform=."
        )
    else:
        frame, statistics = framing.measured(transform, "L" if channels == 1 else "RGB", size)
        channels = len(statistics[0])
        if size and not size == frame.height == frame.width:
            frame = framing.Framing(height=size, width=size, is_grey=frame.is_grey)
    if stated and len(stated[0]) > channels:
        raise AcclimateError(f"{title} takes grey images. Give --normalise just one MEAN/STD pair.")
    longer, aspect = max(frame.height, frame.width), frame.width / frame.height
    layout = ImageFormat(size=longer, channels=channels, aspect=aspect, framing=frame)
    return layout, stated or statistics


def _text_format(opened: Opened, tokenizer: Any, title: str) -> TextFormat:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise AcclimateError(
            f"{title} has no tokenizer. Save one into its folder, or in Python give it as "
            "transform=."
        )
    module: Any = opened.module
    if (options := opened.architecture.options).get("pad_token_id", 0) is None:
        # A language model finds the end of a text by this, and its config often leaves it unset.
        module.config.pad_token_id = options["pad_token_id"] = tokenizer.pad_token_id
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        Path(folder, checkpoints.CONFIG).write_text(json.dumps(options))
        described = sentences.describe(folder)
    model = described.model.model_copy(update={"max_tokens": described.trained_tokens})
    return TextFormat(tokenizer=described.tokenizer, sentences=model)
