"""Every loader, end to end, on a miniature copy of its data set's layout."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torchvision
from PIL import Image
from samples import TINY, flags, shape_images, write_folder

from acclimate.research.paper_benchmarks import (
    BENCHMARKS,
    VISDA_CLASSES,
    Protocol,
    breeds_splits,
    paper_recipe,
)
from acclimate.research.robust_transfer import read_task
from acclimate.training.recipe import build_recipe, read_draft

pytestmark = pytest.mark.slow

SMALL = ["--backbone", "small-cnn", "--image-size", 16, *flags(TINY | {"steps": 1}), "--no-search"]


@pytest.fixture
def tables_only(monkeypatch):
    """Skip the figures and each run's report, which the tests of compare cover."""
    monkeypatch.setattr("acclimate.research.compare._save_figures", lambda *_: None)
    monkeypatch.setattr("acclimate.pipeline.results.write_report", lambda *_: None)


def touch_images(root, names):
    for name, pixels in zip(names, shape_images(len(names))[0], strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)


def miniature(name, root):
    if name == "fmow":
        eras = [
            ("train", 2010),
            ("val", 2014),
            ("test", 2017),
            ("seq", 2010),
            ("val", 2010),
            ("train", 2014),
        ]
        rows = [
            (s, f"{y}-05-01T10:00:00Z", c)
            for (s, y), c, _ in product(eras, ["dam", "port"], range(5))
        ]
        touch_images(root, [f"fmow_v1.1/images/rgb_img_{n}.png" for n in range(len(rows))])
        pd.DataFrame(rows, columns=["split", "timestamp", "category"]).to_csv(
            root / "fmow_v1.1/rgb_metadata.csv"
        )
    elif name == "officehome":
        places = product(["Product", "Art", "Clipart", "Real_World"], ["Bed", "Pen"], range(10))
        touch_images(root, [f"{domain}/{label}/{n:05}.jpg" for domain, label, n in places])
    elif name == "visda":
        listed = [f"trunk0{n % 2 + 1}/{n:x}.jpg" for n in range(24)]
        places = product(["train", "validation"], VISDA_CLASSES, range(4))
        touch_images(
            root, [f"{s}/{c}/{n}.png" for s, c, n in places] + [f"test/{path}" for path in listed]
        )
        (root / "test/image_list.txt").write_text(
            "".join(f"{p} {n % 12}\n" for n, p in enumerate(listed))
        )
        (root / "train/image_list.txt").write_text("aeroplane/0.png 0\n")
    elif name == "cifar10":
        kinds = ["cifar10-train-{}", "cifar10-test-{}", "n02691156_{}"]
        places = enumerate(product(["train", "valid", "test"], ["cat", "ship"], kinds, range(2)))
        touch_images(root, [f"{s}/{c}/{kind.format(n)}.png" for n, (s, c, kind, _) in places])
    else:
        wnids = breeds_splits().query("benchmark == @name")["wnid"]
        touch_images(
            root, [f"{split}/{wnid}/{wnid}_1.JPEG" for split in ("train", "val") for wnid in wnids]
        )
    return root


@pytest.mark.parametrize(
    ("name", "classes", "sizes", "published"),
    [
        ("living17", 17, [34, 34], "82.22"),
        ("nonliving26", 26, [52, 52], "62.23"),
        ("entity13", 13, [130, 130], "81.84"),
        ("entity30", 30, [120, 120], "72.0"),
        ("fmow", 2, [10, 10, 10], "65.25"),
        ("officehome", 2, [20, 20, 20, 20], "27.12"),
        ("visda", 12, [48, 48, 24], "70.08"),
        ("cifar10", 2, [12, 12], "79.94"),
    ],
)
@pytest.mark.usefixtures("tables_only")
def test_each_benchmark_runs_in_both_settings(cli, tmp_path, name, classes, sizes, published):
    cli("benchmark", name, "--root", tmp_path).refused(BENCHMARKS[name].expected, "comes from")
    root = miniature(name, tmp_path / "data")
    source, targets = BENCHMARKS[name].read(name, root)
    assert [len(domain.train) for domain in (source, *targets.values())] == sizes
    assert all(set(t.train.labels) == set(source.train.labels) for t in targets.values())
    assert len(set(source.train.labels)) == classes
    for setting in ("ssl", "uda"):
        result = cli(
            "benchmark",
            name,
            "--root",
            root,
            "--out",
            tmp_path / setting,
            "--setting",
            setting,
            *SMALL,
            ok=True,
        )
        assert pd.read_csv(tmp_path / setting / "table.csv")["accuracy"].between(0, 100).sum() == 4
    assert published in result.out


def test_the_full_scale_recipes_and_scaling():
    def recipe(name, scale=1):
        return build_recipe(
            read_draft("stoc"), paper_recipe(Protocol(name, scale=scale), 25_600, 51_200, 17)
        )

    full, short, cifar = recipe("living17"), recipe("living17", 0.1), recipe("cifar10")
    assert (full.backbone, cifar.backbone, cifar.image_size) == ("resnetblur18", "resnetblur50", 32)
    assert [s.steps for s in full.stages] == [80_000, 4000] and [s.steps for s in short.stages] == [
        8000,
        400,
    ]
    assert (full.stages[0].prototypes, cifar.stages[0].method) == (3000, "simclr")


def test_the_robust_transfer_grid_runs_and_resumes(cli, tmp_path):
    write_folder(tmp_path / "source", *shape_images(90))
    for split in ("train", "test"):
        write_folder(tmp_path / "task" / split, *shape_images(12, seed=len(split)))
    options = ["--source", tmp_path / "source", "--task", tmp_path / "task", "--percents", "0,900"]
    command = ("benchmark", "robust-transfer", *options, "--out", tmp_path / "out", *flags(TINY))
    first, again = cli(*command, ok=True), cli(*command, ok=True)
    assert first.err.count("teacher (erm): 4 steps") == 1 and "added 81" in first.err
    assert "steps" not in again.err and again.out == first.out
    table = pd.read_csv(tmp_path / "out/table.csv")
    assert table[["training", "pseudo-labels %"]].to_numpy().tolist() == [
        ["plain", 0], ["plain", 900], ["adversarial", 0], ["adversarial", 900]
    ]  # fmt: skip
    cli("benchmark", "robust-transfer", "--root", tmp_path).refused("imagenet/train")


def miniature_pets(root):
    names = [f"{breed}_{n}" for breed in ("Abyssinian", "beagle") for n in range(3)]
    touch_images(root, [f"oxford-iiit-pet/images/{name}.jpg" for name in names])
    (root / "oxford-iiit-pet/annotations").mkdir()
    lines = "".join(f"{name} {n // 3 + 1} {n // 3 + 1} 1\n" for n, name in enumerate(names))
    for split in ("trainval", "test"):
        (root / f"oxford-iiit-pet/annotations/{split}.txt").write_text(lines)


def test_the_imagenet_recipe_runs_with_a_torchvision_task(cli, tmp_path):
    write_folder(tmp_path / "imagenet/train", *shape_images(30))
    command = (
        "benchmark",
        "robust-transfer",
        "--root",
        tmp_path,
        "--task",
        "pets",
        "--out",
        tmp_path / "out",
    )
    cli(*command).refused("OxfordIIITPet")
    miniature_pets(tmp_path)
    small = ["--backbone", "small-cnn", "--image-size", 40, *flags({"width": 4, "batch_size": 4})]
    assert "59.6" in cli(*command, *small, "--percents", 900, "--scale", 0.005, ok=True).out


def test_the_other_photo_tasks_load_through_torchvision(tmp_path, monkeypatch):
    aircraft = tmp_path / "fgvc-aircraft-2013b/data"
    touch_images(aircraft, ["images/1.jpg", "images/2.jpg"])
    (aircraft / "variants.txt").write_text("A300\nDC-3\n")
    touch_images(tmp_path, ["food-101/images/pie/1.jpg", "food-101/images/soup/2.jpg"])
    (tmp_path / "food-101/meta").mkdir()
    for first, second in (("trainval", "train"), ("test", "test")):
        (aircraft / f"images_variant_{first}.txt").write_text("1 A300\n2 DC-3\n")
        (tmp_path / f"food-101/meta/{second}.json").write_text(
            '{"pie": ["pie/1"], "soup": ["soup/2"]}'
        )
    touch_images(tmp_path, [f"flowers-102/jpg/image_{n:05}.jpg" for n in (1, 2)])
    scipy.io.savemat(tmp_path / "flowers-102/setid.mat", {"trnid": [1, 2], "tstid": [1, 2]})
    scipy.io.savemat(tmp_path / "flowers-102/imagelabels.mat", {"labels": np.array([1, 2])})
    monkeypatch.setattr(torchvision.datasets.Flowers102, "_check_integrity", lambda _: True)
    for name in ("aircraft", "food", "flowers"):
        for items in read_task(name, tmp_path):
            assert items.content.shape == (2, 32, 32, 3) and items.labels.tolist() == ["0", "1"]
