"""The first paper's eight benchmarks, with its splits, networks and full-scale recipes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate import compute as distributed
from acclimate.compute import numpy_generator
from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.modalities.images.modality import PHOTO_VIEWS
from acclimate.modalities.reading import read, read_dataset
from acclimate.pipeline.job import Job
from acclimate.research import published
from acclimate.research.cells import split_labelled, summarise, write_tables
from acclimate.research.compare import Comparison, run_comparison

# Reading the first paper's data sets as their publishers lay them out.

VISDA_CLASSES = (
    "aeroplane", "bicycle", "bus", "car", "horse", "knife",
    "motorcycle", "person", "plant", "skateboard", "train", "truck",
)  # fmt: skip


@dataclass(frozen=True)
class Domain:
    train: Items
    held_out: Items | None = None
    """The publisher's own, where there is one. Otherwise 20% of `train` is set aside."""


Shift = tuple[Domain, dict[str, Domain]]
"""The source, and each target by name."""


def _listed(folder: Path, paths: Iterable[str], labels: Iterable[object]) -> Items:
    ids, names = np.array(list(paths), object), np.array([str(label) for label in labels], object)
    if not len(ids) or not (folder / ids[0]).is_file():
        raise AcclimateError(f"The images listed for {folder} are not there.")
    return Items(str(folder), ids, [folder / path for path in ids], names, kind="images")


def _class_folders(*candidates: Path) -> Items:
    return read(next(filter(Path.is_dir, candidates), candidates[0]), labelled=True)


def _joined(name: str, parts: Iterable[Items]) -> Items:
    every = list(parts)
    paths = [path for part in every for path in part.content]
    ids, labels = (np.concatenate([getattr(p, key) for p in every]) for key in ("ids", "labels"))
    return Items(name, ids, paths, labels, kind="images")


def breeds_splits() -> pd.DataFrame:
    """Santurkar, Tsipras and Madry's (2021) assignment of ImageNet classes."""
    with (resources.files("acclimate.research") / "breeds_splits.csv").open("rb") as file:
        return pd.read_csv(file)


def _breeds(name: str, root: Path) -> Shift:
    splits = breeds_splits().query("benchmark == @name")

    def part(domain: str, split: str) -> Items:
        found = []
        for wnid, label in splits.loc[splits["domain"] == domain, ["wnid", "class"]].to_numpy():
            files = read(root / split / wnid, labelled=False)
            found.append(
                replace(
                    files, ids=f"{wnid}/" + files.ids, labels=np.full(len(files), label, object)
                )
            )
        return _joined(f"{name} {domain} {split}", found)

    source, target = (
        Domain(part(domain, "train"), part(domain, "val")) for domain in ("source", "target")
    )
    return source, {"target": target}


def _fmow(root: Path) -> Shift:
    folder = root / "fmow_v1.1" if (root / "fmow_v1.1").is_dir() else root
    table = pd.read_csv(folder / "rgb_metadata.csv", usecols=["split", "timestamp", "category"])
    year = table["timestamp"].str[:4].astype(int)

    def part(split: str, years: pd.Series) -> Domain:
        rows = table[(table["split"] == split) & years]
        return Domain(
            _listed(folder, (f"images/rgb_img_{n}.png" for n in rows.index), rows["category"])
        )

    targets = {
        "2013-15": part("val", year.between(2013, 2015)),
        "2016-on": part("test", year >= 2016),
    }
    return part("train", year < 2013), targets


def _officehome(root: Path) -> Shift:
    real = (root / spelling for spelling in ("Real World", "Real_World", "RealWorld"))
    source = Domain(_class_folders(root / "Product"))
    targets = {"art": [root / "Art"], "clipart": [root / "Clipart"], "real-world": list(real)}
    return source, {name: Domain(_class_folders(*places)) for name, places in targets.items()}


def _visda(root: Path) -> Shift:
    def class_folders(split: str) -> Domain:
        parts = {name: read(root / split / name, labelled=False) for name in VISDA_CLASSES}
        paths = [f"{name}/{file}" for name, part in parts.items() for file in part.ids]
        return Domain(_listed(root / split, paths, (path.partition("/")[0] for path in paths)))

    source, validation = class_folders("train"), class_folders("validation")
    listing = pd.read_csv(root / "test" / "image_list.txt", sep=r"\s+", header=None)
    if listing.shape[1] != 2:
        raise AcclimateError("test/image_list.txt has no class indices.")
    test = _listed(root / "test", listing[0], np.array(VISDA_CLASSES)[listing[1]])
    return source, {"validation": validation, "test": Domain(test)}


def _cinic(root: Path) -> Shift:
    """CINIC-10 holds CIFAR-10 itself, in files named cifar10-*, beside its ImageNet images."""
    splits = (_class_folders(root / split) for split in ("train", "valid", "test"))
    everything = _joined("CINIC-10", splits)
    files = pd.Series([path.name for path in everything.content])

    def part(pattern: str) -> Items:
        if not (chosen := files.str.fullmatch(pattern)).any():
            raise AcclimateError(f"No file in {root} is named like {pattern}.")
        return everything.select(np.flatnonzero(chosen))

    source = Domain(part(r"cifar10-train-\d+\.png"), part(r"cifar10-test-\d+\.png"))
    return source, {"cinic10": Domain(part(r"n\d+_\d+\.png"))}


@dataclass(frozen=True)
class Layout:
    load: Callable[[Path], Shift]
    expected: str
    origin: str

    def read(self, name: str, root: Path) -> Shift:
        try:
            return self.load(root)
        except (OSError, ValueError, IndexError) as error:
            raise AcclimateError(
                f"Cannot read {name} from {root}: {str(error).rstrip('.')}. The root should hold "
                f"{self.expected}. The data comes from {self.origin}."
            ) from error


LAYOUTS = {
    name: Layout(
        partial(_breeds, name),
        "train/<wnid>/ and val/<wnid>/",
        "ImageNet (ILSVRC 2012), image-net.org",
    )
    for name in ("living17", "nonliving26", "entity13", "entity30")
} | {
    "fmow": Layout(
        _fmow,
        "fmow_v1.1/rgb_metadata.csv and fmow_v1.1/images/rgb_img_N.png",
        "WILDS, wilds.stanford.edu",
    ),
    "officehome": Layout(
        _officehome,
        "Product/, Art/, Clipart/ and Real World/, each with class folders",
        "Office-Home (Venkateswara et al. 2017)",
    ),
    "visda": Layout(
        _visda,
        "train/<class>/, validation/<class>/, test/trunkNN/ and test/image_list.txt with 'path "
        "index' lines",
        "VisDA-2017's classification track (Peng et al. 2017)",
    ),
    "cifar10": Layout(
        _cinic,
        "train/<class>/, valid/<class>/ and test/<class>/",
        "CINIC-10 (Darlow et al. 2018), which includes CIFAR-10",
    ),
}


# The first paper's eight benchmarks, with its splits, networks and full-scale recipes.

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
