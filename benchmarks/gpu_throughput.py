"""What gpu.py times: the real architectures with random weights, on generated data."""

import gc
import itertools
import os
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import soundfile
import timm
import torch
from PIL import Image
from samples import blobs, shape_images
from signal_samples import HERTZ, tone, waves, write_whisper
from text_samples import reviews, write_encoder

import acclimate
from acclimate.compute import tune_process
from acclimate.console import silenced
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.images.modality import PHOTO_VIEWS
from acclimate.modalities.reading import read_dataset
from acclimate.models.formats import View, Views
from acclimate.models.networks import hardware
from acclimate.pipeline.job import Job, resolve
from acclimate.training.attacks import Attack
from acclimate.training.loop import Trainer
from acclimate.training.recipe import Runner
from acclimate.training.stage import STAGES, State, Training, stage_type

METHODS = [name for name in STAGES if issubclass(stage_type(name), Training)]
NETWORKS = {"small-cnn": 32, "resnet18": 224}
"""With the side of their images."""
E5_SMALL = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
WHISPER_BASE = {"d_model": 512, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
ATTACK_STEPS = 10
LABELLED = 48


class Bench:
    """If `small`, there are few items and they are tiny, and transformers have one layer."""

    def __init__(self, folder, small):
        self.folder, self.small, self.device = folder, small, hardware.pick_device()
        self.empty_cache()
        tune_process()

    def size(self, full, small):
        return small if self.small else full

    def empty_cache(self):
        os.environ["ACCLIMATE_CACHE"] = tempfile.mkdtemp(dir=self.folder)

    def cases(self):
        side = partial(self.size, small=32)
        cases = {
            f"views: {view}, {size} px": partial(self.views, view, size)
            for size in map(side, NETWORKS.values())
            for view in get_args(View)
            if view != "plain"
        }
        for (network, size), method in itertools.product(NETWORKS.items(), METHODS):
            name = f"training: {method}, {network}, {side(size)} px"
            cases[name] = partial(self.image_training, method, network, side(size))
        for norm in ("l2", "linf"):
            name = f"attack: {ATTACK_STEPS} steps in {norm}, resnet18, {side(224)} px"
            cases[name] = partial(self.attack, norm, side(224))
        for kind in ("table", "texts", "clips", "series"):
            cases[f"training: fixmatch, {kind}"] = partial(self.other_training, kind)
        cases |= {
            "frozen: resnet18, JPEG files": self.resnet,
            "frozen: dinov2-small, JPEG files": self.dinov2,
            "frozen: e5-small, texts": self.e5,
            "frozen: whisper-base, WAV files": self.whisper,
            "frozen: random kernels, series": lambda: self.frozen(self.series, "series"),
            "frozen: 50 columns, table": lambda: self.frozen(self.table, "rows"),
        }
        if self.device.type == "cuda":  # Last, because compiling takes a minute.
            cases[f"training: simclr, resnet18, {side(224)} px, compiled"] = partial(
                self.image_training, "simclr", "resnet18", side(224), compile=True
            )
        return cases

    def measure(self, case):
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        with silenced():
            result = case()
        if self.device.type == "cuda":
            result["peak_memory_gb"] = round(torch.cuda.max_memory_allocated(self.device) / 1e9, 2)
        return result

    def rate(self, action, items, warm_up=3):
        """Items a second. The host runs ahead of the device, as it does in real use."""
        for _ in range(self.size(warm_up, min(1, warm_up))):
            action()
        hardware.wait_for(self.device)
        calls, began = 0, time.perf_counter()
        while not calls or time.perf_counter() - began < self.size(1, 0.02):
            action()
            calls += 1
        hardware.wait_for(self.device)
        return round(items * calls / (time.perf_counter() - began), 1)

    def views(self, view, side):
        layout, count = ImageFormat(size=side, channels=3), self.size(256, 16)
        inputs = layout.to_inputs(shape_images(count, side=side)[0], self.device)
        make = partial(layout.make_views, inputs, [view], Views(**PHOTO_VIEWS))
        return {"per_second": self.rate(make, count), "unit": "views", "batch": count}

    def trainer(self, data, method, keys):
        contrastive = not stage_type(method).fits_classes
        name, stage = ("stoc", "pretrain") if contrastive else ("st", "train")
        keys = keys | {"pretrained": False, f"{stage}.method": method, "steps": 10**6}
        keys |= {"batch_size": 2} if self.small else {}
        recipe, _, loaded, model = resolve(Job(read_dataset(data, data), name, keys))
        return Trainer(recipe.stages[0], State(model, loaded.domains), Runner(recipe))

    def training(self, trainer):
        """Beside the limit, which is the same step on a batch that is already made."""
        ready, numbers = trainer.batch(0), itertools.count()
        views = sum(len(view) for stream in ready.views.values() for view in stream)

        def step():
            number = next(numbers)
            trainer.learn(trainer.batch(number), number)

        return {
            "per_second": self.rate(step, views),
            "unit": "views",
            "limit_per_second": self.rate(partial(trainer.learn, ready, 0), views, warm_up=0),
            "batch": trainer.stage.batch,
        }

    def image_trainer(self, method, network, side, **keys):
        keys |= PHOTO_VIEWS | {"backbone": network, "image_size": side, "batch_size": 64}
        keys |= {"small_stem": False} if network == "resnet18" else {}
        return self.trainer(shape_images(self.size(256, 30), side=side), method, keys)

    def image_training(self, *arguments, **keys):
        return self.training(self.image_trainer(*arguments, **keys))

    def other_training(self, kind):
        return self.training(self.trainer(getattr(self, kind)[0], "fixmatch", {}))

    def attack(self, norm, side):
        trainer = self.image_trainer("erm", "resnet18", side)
        batch, model = trainer.batch(0), trainer.model.eval()
        images = batch.views["labelled"][0].clone()
        attack = partial(Attack(model, norm, 0.03).pgd, images, batch.labels, ATTACK_STEPS, 0.01)
        return {"per_second": self.rate(attack, len(images), 1), "unit": "images"}

    def frozen(self, data, unit, **options):
        """A whole `predict`, with reading and decoding, and nothing in the cache."""
        labelled, batch, count = data
        run = acclimate.adapt(labelled, recipe="reference", **options)

        def predict():
            self.empty_cache()
            assert len(run.predict(batch)) == count

        return {"per_second": self.rate(predict, count, 1), "unit": unit, "items": count}

    def resnet(self):
        folder = self.folder / "resnet18"
        timm.models._hub.save_for_hf(timm.create_model("resnet18"), folder, safe_serialization=True)
        return self.frozen(self.photos, "images", backbone=folder, image_size=self.size(224, 32))

    def dinov2(self):
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
        folder = self.folder / "dinov2-small"
        config = Dinov2Config(**sizes, num_hidden_layers=self.size(12, 1))
        Dinov2Model(config).save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text("{}")
        return self.frozen(self.photos, "images", backbone=folder, image_size=self.size(224, 28))

    def e5(self):
        sizes = E5_SMALL | {"num_hidden_layers": self.size(12, 1), "max_position_embeddings": 512}
        return self.frozen(self.texts, "texts", backbone=write_encoder(self.folder / "e5", **sizes))

    def whisper(self):
        sizes = WHISPER_BASE | {"encoder_layers": self.size(6, 1)}
        backbone = write_whisper(self.folder / "whisper-base", **sizes)
        return self.frozen(self.clips, "clips", backbone=backbone)

    # Each kind of data is a labelled input, a batch to predict, and the size of that batch.

    def files(self, count, suffix, write):
        root = Path(tempfile.mkdtemp(dir=self.folder))
        for part, size in (("labelled", LABELLED), ("batch", count)):
            for number, name in zip(range(size), itertools.cycle(HERTZ)):
                (root / part / name).mkdir(parents=True, exist_ok=True)
                write(root / part / name / f"{number}{suffix}", name, number)
        return root / "labelled", root / "batch", count

    @cached_property
    def photos(self):
        def write(path, _, number):
            coarse = np.random.default_rng(number).integers(0, 256, (30, 40, 3), np.uint8)
            Image.fromarray(coarse).resize(self.size((500, 375), (64, 48))).save(path, quality=90)

        return self.files(self.size(1024, 16), ".jpg", write)

    @cached_property
    def clips(self):
        def write(path, name, number):
            soundfile.write(path, tone(HERTZ[name], 16000, self.size(4, 0.2), number), 16000)

        return self.files(self.size(512, 16), ".wav", write)

    @cached_property
    def texts(self):
        """Of about 60 words."""
        count, parts = self.size(4096, 32), reviews(200)
        picks = np.random.default_rng(0).integers(0, 100, (count + LABELLED, self.size(6, 2)))
        picks = 2 * picks + np.arange(len(picks))[:, None] % 2  # Labels alternate.
        texts = [" ".join(row) for row in parts["text"].to_numpy()[picks]]
        frame = pd.DataFrame({"text": texts, "label": parts["label"].to_numpy()[picks[:, 0]]})
        return frame[:LABELLED], texts[LABELLED:], count

    @cached_property
    def series(self):
        count, steps = self.size(4096, 16), self.size(512, 48)
        series, labels = waves(LABELLED, steps=steps)
        np.savez(self.folder / "labelled.npz", series=series, labels=labels)
        np.savez(self.folder / "batch.npz", series=waves(count, 1, steps=steps)[0])
        return self.folder / "labelled.npz", self.folder / "batch.npz", count

    @cached_property
    def table(self):
        """The classes differ by a product of columns too, so that the model has trees."""
        count, known = self.size(200_000, 400), self.size(4000, 300)
        rows, labels = blobs([(count + known) // 2] * 2, features=50)
        labels ^= (rows[:, 0] > rows[:, 0].mean()) & (rows[:, 1] > rows[:, 1].mean())
        frame = pd.DataFrame(rows).add_prefix("x")
        return frame[:known].assign(label=labels[:known]), frame[known:], count
