"""The first paper's eight benchmarks, with its splits, networks and full-scale recipes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapting.job import Job
from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.modalities.images.view_defaults import PHOTO_VIEWS
from acclimate.modalities.reading import read_dataset
from acclimate.research import published
from acclimate.research.cells import split_labelled, summarise, write_tables
from acclimate.research.compare import Comparison, run_comparison
from acclimate.research.layouts import LAYOUTS, Domain
from acclimate.runtime import distributed
from acclimate.runtime.seeding import numpy_generator

HELD_OUT_SHARE, SSL_LABEL_SHARE, SSL_EPOCHS = 0.2, 0.1, 2000
FULL_VIEWS = PHOTO_VIEWS | {"flip": True, "recolour": False}


@dataclass(frozen=True)
class Protocol:
    name: str
    setting: str = "uda"
    scale: float = 1
    seeds: int = 1
    search: bool = True
    ablation: bool = False
    probes: bool = False


def _random_split(items: Items, share: float) -> tuple[Items, Items]:
    """The rest, and `share` of the items. Labels play no part."""
    order = numpy_generator("split").permutation(len(items))
    held, rest = np.split(order, [math.ceil(share * len(items))])
    return items.select(np.sort(rest)), items.select(np.sort(held))


def _train_and_held_out(domain: Domain) -> tuple[Items, Items]:
    return (
        (domain.train, domain.held_out)
        if domain.held_out
        else _random_split(domain.train, HELD_OUT_SHARE)
    )


def paper_recipe(protocol: Protocol, labelled: int, pooled: int, classes: int) -> dict[str, Any]:
    """Overrides that turn `stoc` into the paper's recipe for this benchmark."""
    name, schedule = protocol.name, published.SCHEDULES[protocol.name]
    pretrain: dict[str, Any]
    if name == "cifar10":
        epochs = 1000
        pretrain = {
            "method": "simclr",
            "batch_size": 512,
            "temperature": 0.5,
            "learning_rate": 1.0,
            "weight_decay": 1e-4,
        }
    else:
        epochs = 400
        pretrain = {"batch_size": 256, "learning_rate": 0.6, "weight_decay": 1e-6, "local_crops": 6}
        pretrain |= {"freeze_prototypes": 1 / epochs, "prototypes": 10 * classes}
        if name in published.BREEDS:
            pretrain |= {
                "prototypes": 3000,
                "epsilon": 0.05,
                "queue": 3840,
                "queue_start": 15 / epochs,
            }
    passes = schedule.epochs if protocol.setting == "uda" else SSL_EPOCHS
    pretrain |= {
        "optimizer": "lars",
        "patience": 20,
        "steps": math.ceil(protocol.scale * epochs * pooled / pretrain["batch_size"]),
    }
    train = {
        "optimizer": "sgd",
        "batch_size": schedule.batch_size,
        "steps": math.ceil(protocol.scale * passes * labelled / schedule.batch_size),
        "learning_rate": schedule.learning_rates[len(schedule.learning_rates) // 2],
        "weight_decay": 1e-4,
        "unlabelled_ratio": 7,
        "ema": 0.999,
        "pool": "pooled" if protocol.setting == "uda" else "target",
    }
    if protocol.setting == "ssl":
        pretrain["pool"] = "target"  # That pool already holds the labelled images.
    return {
        "backbone": "resnetblur18" if name in published.BREEDS else "resnetblur50",
        "pretrained": False,
        "image_size": 32 if name == "cifar10" else 224,
        "channels": 3,
        "validation": 0,
        **{f"views.{key}": value for key, value in FULL_VIEWS.items()},
        **{f"pretrain.{key}": value for key, value in pretrain.items()},
        **{f"train.{key}": value for key, value in train.items()},
    }


def _with_user_keys(paper: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A user's key for all stages must beat the paper's keys for single ones."""
    return {
        key: value for key, value in paper.items() if key.rpartition(".")[2] not in overrides
    } | dict(overrides)


def run_benchmark(
    protocol: Protocol, root: Path, out: Path, overrides: Mapping[str, Any]
) -> pd.DataFrame:
    """The table of results, averaged over the benchmark's targets, beside the published ones."""
    if protocol.setting not in ("uda", "ssl"):
        raise AcclimateError(
            f"--setting is uda (shift) or ssl (no shift), not {protocol.setting!r}."
        )
    source, targets = LAYOUTS[protocol.name].read(protocol.name, root)
    labelled, holdout = _train_and_held_out(source)
    if protocol.setting == "uda":
        pairs = {name: _train_and_held_out(domain) for name, domain in targets.items()}
    else:
        holdout, test = _random_split(holdout, 0.5)
        pairs = {"no-shift": (labelled, test)}
        labelled, _ = split_labelled(labelled, SSL_LABEL_SHARE, "labels")

    results = []
    for name, (pool, test) in pairs.items():
        task = read_dataset(labelled, pool)
        pooled = len(pool) + len(labelled) * (protocol.setting == "uda")
        keys = _with_user_keys(
            paper_recipe(protocol, len(labelled), pooled, len(task.classes)), overrides
        )
        study = Comparison(
            Job(task, "stoc", keys),
            test,
            protocol.seeds,
            protocol.ablation,
            protocol.probes,
            published.SCHEDULES[protocol.name].learning_rates if protocol.search else (),
            published.WEIGHT_DECAYS if protocol.search else (),
            holdout,
        )
        results.append(run_comparison(study, out / name).assign(target=name))
    every = pd.concat(results)
    by_seed = every.drop(columns="target").groupby(["recipe", "seed"], sort=False)
    means = by_seed.agg(lambda scores: scores.astype(float).mean(skipna=False))
    table = summarise(means.reset_index(), ["recipe"])
    table["published"] = [
        published.stoc_accuracy(protocol.name, protocol.setting, r) for r in table["recipe"]
    ]
    distributed.on_writer(lambda: write_tables(out, every, table=table))
    return table
