"""Throughput beside the peers and beside the limit, which is the model on ready tensors.

Contenders take turns within each round, and every figure is the median of the rounds' ratios.
"""

import os
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import peers
import torch
from PIL import Image
from saved import Table, save
from suites import parser

from acclimate import adapt
from acclimate.compute import tune_process
from acclimate.console import silenced
from acclimate.modalities.images import reader as images
from acclimate.modalities.images.augment import make_view
from acclimate.modalities.images.formats import ImageFormat, load_pixels
from acclimate.modalities.images.modality import PHOTO_VIEWS
from acclimate.modalities.reading import read, read_dataset
from acclimate.models.formats import Views
from acclimate.models.networks import hardware
from acclimate.pipeline.job import Job, resolve
from acclimate.training.loop import Trainer
from acclimate.training.recipe import Runner
from acclimate.training.stage import State

ROUNDS, CORES = 3, os.cpu_count()
SMALL, LARGE = (ImageFormat(size=size, channels=3) for size in (32, 224))
VIEWS = Views(flip=True, shift=0.125, cutout=0.5, crop_area=0.3)
DEVICE = hardware.pick_device()
PREFETCHED = 2
NETWORKS = {
    "small-cnn": {"backbone": "small-cnn", "depth": 1},  # Three convolutions, as in the demo.
    "resnet18": {"backbone": "resnet18", "small_stem": False},
}


def write(rows):
    table = Table(
        "Views or images per second: a higher ratio is better", ["Work", "acclimate", "Ratio"], rows
    )
    save("speed", [table])


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def rate(action, seconds=1.2, warm_up=1):
    """Calls a second."""
    for _ in range(warm_up):
        action()
    calls, began = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - began < seconds:
        action()
        hardware.wait_for(DEVICE)
        calls += 1
    return calls / (time.perf_counter() - began)


def best_loader(make_action):
    """The rate, as a function, of the best way to share the cores between workers and model."""

    def measure(workers, own):
        with threads(own):  # Batches that workers made during start-up must not count.
            return rate(make_action(workers), warm_up=1 + PREFETCHED * workers)

    shares = {(0, CORES), (CORES - 1, 1), (CORES, 1)}
    return partial(measure, *max(shares, key=lambda share: measure(*share)))


def report(name, ours, others, items):
    rounds = np.array(
        [[contender() for contender in (ours, *others.values())] for _ in range(ROUNDS)]
    )
    ratios = np.median(rounds[:, :1] / rounds[:, 1:], 0)
    against = ", ".join(
        f"{ratio:.2f} x {other}" for other, ratio in zip(others, ratios, strict=True)
    )
    return [name, f"{items * np.median(rounds[:, 0]):,.0f}", against]


def small_views(pixels, pictures):
    cpu, batch = torch.device("cpu"), pixels[:256]
    for view, transform in (("contrastive", peers.simclr.transforms[0]), ("strong", peers.strong)):
        contenders = (
            lambda view=view: make_view(SMALL.to_inputs(batch, cpu), view, VIEWS),
            lambda transform=transform: torch.stack([transform(image) for image in pictures[:256]]),
            lambda view=view: peers.KORNIA[view](SMALL.to_inputs(batch, cpu)),
        )
        ours, pil, kornia = (partial(rate, contender) for contender in contenders)
        with threads(1), torch.no_grad():
            row = report(
                f"{view} views, one core", ours, {"torchvision": pil, "kornia": kornia}, 256
            )
        yield row


def multi_crop(photos):
    cached, views = load_pixels(photos, LARGE)[0], Views(flip=True)

    def ours():
        batch = LARGE.to_inputs(cached[np.random.randint(len(cached), size=16)], DEVICE)
        return LARGE.make_views(batch, ["contrastive"] * 2 + ["local"] * 6, views)

    def theirs(workers):
        return partial(next, peers.endless(photos.content, peers.photo_multi_crop, 16, workers))

    return report("multi-crop, 224 px", partial(rate, ours), {"lightly": best_loader(theirs)}, 16)


def steps(source, pictures, network, method):
    name, stage = ("st", "train") if method == "fixmatch" else ("stoc", "pretrain")
    keys = NETWORKS[network] | {"pretrained": False, f"{stage}.method": method, "steps": 10**6}
    keys |= PHOTO_VIEWS | {"crop_area": VIEWS.crop_area}  # As much work as the peer's views.
    recipe, _, data, model = resolve(Job(read_dataset(source, source), name, keys))
    trainer = Trainer(recipe.stages[0], State(model, data.domains), Runner(recipe))
    ready, numbers = trainer.batch(0), iter(range(10**6))

    def ours():
        step = next(numbers)
        trainer.learn(trainer.batch(step), step)

    rate(ours, seconds=3)  # The allocator takes some steps to settle.
    peer_step = partial(peers.training_step, method, trainer, pictures)
    others = {
        "the plain loop": partial(rate, peer_step(0)),
        "the peer": best_loader(peer_step),
        "the limit": partial(rate, partial(trainer.learn, ready, 0)),
    }
    views = sum(len(view) for stream in ready.views.values() for view in stream)
    return report(f"{method} steps, {network}", partial(rate, ours), others, views)


def predicting(photos):
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "backbone": "resnet18",
            "from_scratch": True,
            "image_size": 128,
            "overrides": {"steps": 1},
        }
        classifier = adapt(
            photos.select(np.arange(0, len(photos), 8)), None, folder, recipe="erm", **options
        )
    model = classifier.module
    ready = model.blank_inputs(model.layout.batch_size(model.device))

    def limit():
        with torch.inference_mode():
            on_tensors = rate(partial(model, ready)) * len(ready) / len(photos)
        return min(
            on_tensors,
            CORES * rate(lambda: [images.decode(path) for path in photos.content], warm_up=0),
        )

    ours = partial(rate, partial(classifier.predict, photos), warm_up=0)
    return report("predict, ResNet-18 at 128 px", ours, {"the limit": limit}, len(photos))


def main():
    data = parser(__doc__).parse_args().data
    tune_process()
    cifar, photos = (read(data / name, labelled=True) for name in ("cifar10/test", "office/amazon"))
    photos = photos.select(np.arange(0, len(photos), 7))
    pixels = load_pixels(cifar, SMALL)[0]
    pictures = [Image.fromarray(image) for image in pixels]
    with silenced():
        rows = [*small_views(pixels, pictures), multi_crop(photos)]
        for network, method in product(NETWORKS, ("simclr", "swav", "fixmatch")):
            rows.append(steps((pixels, cifar.labels), pictures, network, method))
        write([*rows, predicting(photos)])


if __name__ == "__main__":
    main()
