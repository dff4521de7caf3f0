"""The first paper's eight benchmarks, with its splits, networks and full-scale recipes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator, on_writer
from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read, read_dataset
from acclimate.pipeline.job import Job
from acclimate.research.compare import Comparison, run_comparison
from acclimate.research.experiment import StudyFolder, published, split_labelled, summarise
from acclimate.settings import suggestion
from acclimate.training.recipe import from_user, read_draft

BREEDS = ("living17", "nonliving26", "entity13", "entity30")

VISDA_CLASSES = (
    "aeroplane", "bicycle", "bus", "car", "horse", "knife",
    "motorcycle", "person", "plant", "skateboard", "train", "truck",
)  # fmt: skip


@dataclass(frozen=True)
class Domain:
    train: Items
    held_out: Items | None = None
    """The data set's own held-out split, if it has one. Otherwise 20% of `train` is set aside."""

    def split(self) -> tuple[Items, Items]:
        """Return the items to train on, and those held out."""
        if self.held_out:
            return self.train, self.held_out
        return _random_split(self.train, HELD_OUT_SHARE)


Shift = tuple[Domain, dict[str, Domain]]
"""The source, and each target by name."""


def _listed(folder: Path, paths: Iterable[str], labels: Iterable[object]) -> Items:
    """Return the images at these paths in `folder`, with these labels."""
    ids, names = np.array(list(paths), object), np.array([str(label) for label in labels], object)
    if not len(ids) or not (folder / ids[0]).is_file():
        raise AcclimateError(f"The images that are listed for {folder} are missing.")
    return Items(str(folder), ids, [folder / path for path in ids], names, kind="images")


def _class_folders(*candidates: Path) -> Items:
    return read(next(filter(Path.is_dir, candidates), candidates[0]), labelled=True)


def _labelled_folders(root: Path, labels: Iterable[Sequence[str]]) -> Items:
    """Read the images of some of the folders in `root`, given as pairs of folder and label."""
    found = [(name, label, read(root / name, labelled=False).ids) for name, label in labels]
    paths = [f"{name}/{file}" for name, _, files in found for file in files]
    return _listed(root, paths, (label for _, label, files in found for _ in files))


def breeds_splits() -> pd.DataFrame:
    """Return Santurkar, Tsipras and Madry's (2021) assignment of ImageNet classes."""
    return pd.read_csv(Path(__file__).with_name("breeds_splits.csv"))


def _breeds(name: str, root: Path) -> Shift:
    splits = breeds_splits().query("benchmark == @name")

    def part(domain: str) -> Domain:
        labels = splits.loc[splits["domain"] == domain, ["wnid", "class"]].to_numpy()
        return Domain(*(_labelled_folders(root / split, labels) for split in ("train", "val")))

    return part("source"), {"target": part("target")}


def _fmow(root: Path) -> Shift:
    folder = root / "fmow_v1.1" if (root / "fmow_v1.1").is_dir() else root
    table = pd.read_csv(folder / "rgb_metadata.csv", usecols=["split", "timestamp", "category"])
    year = table["timestamp"].str[:4].astype(int)

    def part(split: str, years: pd.Series) -> Domain:
        rows = table[(table["split"] == split) & years]
        paths = (f"images/rgb_img_{number}.png" for number in rows.index)
        return Domain(_listed(folder, paths, rows["category"]))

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
    labels = [(name, name) for name in VISDA_CLASSES]
    source = Domain(_labelled_folders(root / "train", labels))
    validation = Domain(_labelled_folders(root / "validation", labels))
    listing = pd.read_csv(root / "test" / "image_list.txt", sep=r"\s+", header=None)
    if listing.shape[1] != 2:
        raise AcclimateError("test/image_list.txt needs a class index after each path.")
    test = _listed(root / "test", listing[0], np.array(VISDA_CLASSES)[listing[1]])
    return source, {"validation": validation, "test": Domain(test)}


def _cinic(root: Path) -> Shift:
    """Read CIFAR-10 as the source, and the rest of CINIC-10 as the target.

    CINIC-10 holds CIFAR-10 itself, in files named cifar10-*, beside its ImageNet images.
    """
    splits = [_class_folders(root / split) for split in ("train", "valid", "test")]
    paths = [path for split in splits for path in split.content]
    ids = np.concatenate([split.ids for split in splits])
    labels = np.concatenate([split.known_labels for split in splits])
    everything = Items("CINIC-10", ids, paths, labels, kind="images")
    files = pd.Series([path.name for path in paths])

    def part(pattern: str) -> Items:
        if not (chosen := files.str.fullmatch(pattern)).any():
            raise AcclimateError(f"No file in {root} is named like {pattern}.")
        return everything.select(np.flatnonzero(chosen))

    source = Domain(part(r"cifar10-train-\d+\.png"), part(r"cifar10-test-\d+\.png"))
    return source, {"cinic10": Domain(part(r"n\d+_\d+\.png"))}


@dataclass(frozen=True)
class Benchmark:
    """Where a data set comes from and how it is read, with the paper's grid of learning rates."""

    load: Callable[[Path], Shift]
    expected: str
    origin: str
    learning_rates: tuple[float, ...]

    def read(self, name: str, root: Path | None) -> Shift:
        origin = f"The data comes from {self.origin}."
        if root is None:
            raise AcclimateError(f"Give --root, a folder with {self.expected}. {origin}")
        try:
            return self.load(root)
        except (OSError, ValueError, IndexError) as error:
            raise AcclimateError(
                f"Cannot read {name} from {root}: {str(error).rstrip('.')}. The root should hold "
                f"{self.expected}. {origin}"
            ) from error


_IMAGENET = "train/<wnid>/ and val/<wnid>/", "ImageNet (ILSVRC 2012), image-net.org"
_BREEDS_RATES = (0.4, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005)
_WILDS_RATES = (0.01, 0.003, 0.001, 0.0003, 0.0001)
BENCHMARKS = {
    **{name: Benchmark(partial(_breeds, name), *_IMAGENET, _BREEDS_RATES) for name in BREEDS},
    "fmow": Benchmark(
        _fmow,
        "fmow_v1.1/rgb_metadata.csv and fmow_v1.1/images/rgb_img_N.png",
        "WILDS, wilds.stanford.edu",
        _WILDS_RATES,
    ),
    "officehome": Benchmark(
        _officehome,
        "Product/, Art/, Clipart/ and Real World/, each with class folders",
        "Office-Home (Venkateswara et al. 2017)",
        _WILDS_RATES,
    ),
    "visda": Benchmark(
        _visda,
        "train/<class>/, validation/<class>/, test/trunkNN/ and test/image_list.txt with 'path "
        "index' lines",
        "VisDA-2017's classification track (Peng et al. 2017)",
        (0.03, 0.01, 0.003, 0.001, 0.0003),
    ),
    "cifar10": Benchmark(
        _cinic,
        "train/<class>/, valid/<class>/ and test/<class>/",
        "CINIC-10 (Darlow et al. 2018), which includes CIFAR-10",
        (0.2, 0.1, 0.05, 0.01, 0.003, 0.001),
    ),
}
WEIGHT_DECAYS = (1e-3, 1e-4, 1e-5, 0.0)
HELD_OUT_SHARE, SSL_LABEL_SHARE, SSL_EPOCHS = 0.2, 0.1, 2000


@dataclass(frozen=True)
class Protocol:
    """Which benchmark to run, and the options of the `benchmark` command."""

    name: str
    setting: str = "uda"
    scale: float = 1
    seeds: int = 1
    search: bool = True
    ablation: bool = False
    probes: bool = False


def _random_split(items: Items, share: float) -> tuple[Items, Items]:
    """Split off `share` of the items, ignoring their labels. Return the rest, then those."""
    order = numpy_generator("split").permutation(len(items))
    held, rest = np.split(order, [math.ceil(share * len(items))])
    return items.select(np.sort(rest)), items.select(np.sort(held))


def paper_recipe(protocol: Protocol, labelled: int, pooled: int, classes: int) -> dict[str, Any]:
    """Return the overrides that turn `stoc` into the paper's recipe for this benchmark."""
    keys = read_draft("stoc-breeds" if protocol.name in BREEDS else f"stoc-{protocol.name}")
    pretrain, train = keys.pop("stages")
    if pretrain["method"] == "swav":
        pretrain.setdefault("prototypes", 10 * classes)
        del pretrain["method"]
    train["pool"] = "pooled"
    if protocol.setting != "uda":  # The target then already holds the labelled images.
        pretrain["pool"], train["pool"], train["epochs"] = "target", "target", SSL_EPOCHS
    for stage, items in ((pretrain, pooled), (train, labelled)):
        epochs = protocol.scale * stage.pop("epochs")
        stage["steps"] = math.ceil(epochs * items / stage["batch_size"])
    # `stoc` has these names and methods already, and the steps replace the epochs.
    del keys["name"], pretrain["name"], train["name"], train["method"], train["epochs_of"]
    parts = {"views": keys.pop("views"), "pretrain": pretrain, "train": train}
    return keys | {f"{name}.{key}": part[key] for name, part in parts.items() for key in part}


def run_benchmark(
    protocol: Protocol, root: Path | None, out: Path, overrides: Mapping[str, Any]
) -> pd.DataFrame:
    """Run a benchmark, and return the means over its targets beside the published figures."""
    if protocol.name not in BENCHMARKS:
        advice = suggestion(protocol.name, [*BENCHMARKS, "robust-transfer"])
        raise AcclimateError(f"Unknown benchmark {protocol.name!r}. {advice}")
    benchmark, setting = BENCHMARKS[protocol.name], protocol.setting
    if setting not in ("uda", "ssl"):
        raise AcclimateError(f"--setting must be uda (with shift) or ssl (none), not {setting!r}.")
    source, targets = benchmark.read(protocol.name, root)
    labelled, holdout = source.split()
    if setting == "uda":
        pairs = {name: domain.split() for name, domain in targets.items()}
    else:
        holdout, test = _random_split(holdout, 0.5)
        pairs = {"no-shift": (labelled, test)}
        labelled, _ = split_labelled(labelled, SSL_LABEL_SHARE, "labels")

    results = []
    for name, (pool, test) in pairs.items():
        task = read_dataset(labelled, pool)
        pooled = len(pool) + len(labelled) * (setting == "uda")
        paper = paper_recipe(protocol, len(labelled), pooled, len(task.classes))
        # A user's key for all stages must beat the paper's keys for single ones.
        keys = {key: value for key, value in paper.items() if key.split(".")[-1] not in overrides}
        job = Job(task, *from_user("stoc", keys | dict(overrides)))
        rates, decays = (benchmark.learning_rates, WEIGHT_DECAYS) if protocol.search else ((), ())
        options = protocol.seeds, protocol.ablation, protocol.probes
        study = Comparison(job, test, *options, rates, decays, holdout)
        results.append(run_comparison(study, out / name).assign(target=name))
    every = pd.concat(results)
    by_seed = every.drop(columns="target").groupby(["recipe", "seed"], sort=False)
    means = by_seed.agg(lambda scores: scores.astype(float).mean(skipna=False))
    table = summarise(means.reset_index(), ["recipe"])
    table["published"] = [published(protocol.name, setting, recipe) for recipe in table["recipe"]]
    on_writer(lambda: StudyFolder(out).write_tables(every, table=table))
    return table
