import json
import shutil
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from samples import TINY, blob_tables, shape_images, write_folder
from scipy import sparse

import acclimate
from acclimate import AcclimateError
from acclimate.data import archives
from acclimate.modalities.images.formats import ImageFormat, load_pixels
from acclimate.modalities.images.modality import white_levels
from acclimate.modalities.reading import read, read_dataset

IMAGES, LABELS = shape_images(3)
NAMES = [f"{label}/{number:03}.png" for number, label in enumerate(LABELS)]
LAYOUT = ImageFormat(size=16, channels=3)


@pytest.fixture(autouse=True)
def _in_a_folder_of_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "images", IMAGES, LABELS)


def assert_pictures(given):
    items = read(given, labelled=True)
    pixels, failures = load_pixels(items, LAYOUT)
    assert not failures and np.array_equal(pixels, IMAGES)
    assert items.labels.tolist() == LABELS.tolist() and len(set(items.keys)) == 3
    return items


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("parts", [("images", "."), (".", "images")])
def test_archives_are_read_as_their_folder(kind, parts, tmp_path_factory):
    archive = shutil.make_archive(tmp_path_factory.mktemp("packed") / "a", kind, *parts)
    assert assert_pictures(archive).ids.tolist() == NAMES


@pytest.mark.parametrize("name", ["../../../out.png", "a\\..\\..\\out.png", "{}/out.png"])
def test_an_archive_never_writes_outside_its_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), b"x")
    with pytest.raises(AcclimateError, match="points outside"):
        read("a.zip", labelled=False)
    assert not list(tmp_path.rglob("out.png"))


def test_links_in_an_archive_are_not_made(tmp_path):
    with tarfile.open("a.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.add(f"images/{NAMES[0]}", "link/out.png")
    assert len(read("a.tar", labelled=False)) == 1 and not (tmp_path / "out.png").exists()


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES"])
def test_archives_have_limits(kind, limit, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(archives, limit, 2)
    with pytest.raises(AcclimateError, match="over the limit"):
        read(shutil.make_archive("a", kind, "images"), labelled=True)


@pytest.mark.parametrize("splits", [("train", "val", "test"), ("Training", "Testing"), ("train",)])
def test_a_source_in_splits_is_its_training_split(splits, tmp_path):
    for split in splits:
        write_folder(tmp_path / "data" / split, IMAGES // (1 + (split != splits[0])), LABELS)
    assert_pictures("data")
    if len(splits) > 1:
        with pytest.raises(AcclimateError, match=f"holds the splits.*'{splits[0]}'"):
            read("data", labelled=True, like="images")


def test_train_is_a_class_only_beside_other_classes(tmp_path):
    write_folder(tmp_path / "vehicles", IMAGES, ["bus", "train", "tram"])
    assert read("vehicles", labelled=True).labels.tolist() == ["bus", "train", "tram"]
    write_folder(tmp_path / "unsorted", IMAGES, ["train", "train", "test"])
    with pytest.raises(AcclimateError, match="unsorted/train has images outside any class"):
        read("unsorted", labelled=True)


@pytest.mark.parametrize("column", ["file_name", "Image", "photo"])
@pytest.mark.parametrize("prefix", ["", "images\\"])
def test_a_manifests_column_may_have_any_name(column, prefix):
    listed = pd.DataFrame({"n": range(3), column: [prefix + n for n in NAMES], "label": LABELS})
    listed.to_csv("a.csv", index=False)
    assert_pictures("a.csv")
    assert read(listed.assign(a=1.5, b=2.5, c=3.5), labelled=True).kind == "table"


def test_metadata_in_a_folder_gives_the_labels(tmp_path):
    write_folder(tmp_path / "data", IMAGES, ["train"] * 3)
    listed = pd.DataFrame({"file_name": ["000.png", "001.png", "002.png"], "label": LABELS})
    listed.to_json("data/train/metadata.jsonl", orient="records", lines=True)
    write_folder(tmp_path / "data", IMAGES, ["test"] * 3)
    assert_pictures("data")
    assert read("data/train", labelled=False).labels is None


def test_hugging_faces_shards_of_image_bytes(tmp_path):
    cells = [{"bytes": (tmp_path / "images" / name).read_bytes(), "path": None} for name in NAMES]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": [*LABELS]}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": range(3)}, metadata=notes)
    (tmp_path / "set/data").mkdir(parents=True)
    (tmp_path / "set/README.md").touch()
    shards = {"train-0-of-2": table[:2], "train-1-of-2": table[2:], "test-0-of-1": table}
    for name, rows in shards.items():
        parquet.write_table(rows, f"set/data/{name}.parquet")
    assert assert_pictures("set").ids.tolist() == [0, 1, 2]


def test_pictures_in_memory(tmp_path):
    tensor = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    pictures = list(map(Image.fromarray, IMAGES))
    paths = [tmp_path / "images" / name for name in NAMES]
    for given in (tensor, tensor / 255, list(tensor / 255), pictures, paths, map(str, paths)):
        assert_pictures((given, LABELS))
    assert_pictures(pd.DataFrame({"image": pictures, "label": LABELS}))
    for one in (pictures[0], IMAGES[0]):
        assert np.array_equal(load_pixels(read(one, labelled=False), LAYOUT)[0], IMAGES[:1])
    mixed = [np.full((side, side + 2, 3), side, np.uint8) for side in (8, 20)] + [IMAGES[0, ..., 0]]
    pixels, _ = load_pixels(read(mixed, labelled=False), LAYOUT)
    assert pixels[:, 0, 0, 1].tolist() == [8, 20, IMAGES[0, 0, 0, 0]]
    with pytest.raises(AcclimateError, match="not normalised"):
        read(tensor / 128 - 1, labelled=False, like="images")


def test_heic_is_decoded_or_counted_as_unreadable(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (16, 16), "#808080")).save(
        "images/bar/a.HEIC"
    )
    (tmp_path / "images/bar/b.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    pixels, failures = load_pixels(read("images/bar", labelled=False), LAYOUT)
    assert list(failures) == [2] and np.abs(pixels[1] - 128.0).max() < 4


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ([], [4000, 5000, 60000], [16, 19, 233]),
        ([200, 4000], [200, 2000, 4095], [12, 125, 255]),
        ([60000], [2000, 4095], [125, 255]),
    ],
)
def test_deep_images_share_one_white(source, target, expected):
    def scans(levels):
        return [Image.fromarray(np.full((8, 8), level, np.uint16)) for level in levels]

    dataset = read_dataset(
        (scans(source) * 2, ["a", "b"] * len(source)) if source else "images", scans(target)
    )
    layout = LAYOUT.model_copy(update={"whites": white_levels(dataset)})
    assert load_pixels(dataset.target, layout)[0][:, 0, 0, 0].tolist() == expected
    assert repr(LAYOUT) == "ImageFormat(kind='images', size=16, channels=3, shrink=None)"


def test_tables_in_parts_archives_and_other_libraries(tmp_path):
    frame = pd.DataFrame({"0": [1.5, 0, 2], "1": [0, 4.0, 8], "label": LABELS})
    rows = frame.drop(columns="label").to_numpy()
    frame.to_parquet("keyed", partition_cols=["label"])
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    frame[:2].to_csv("parts/part-2.csv", index=False)
    frame[2:].to_csv("parts/part-10.csv", index=False)
    for name in ("a.csv.zip", "a.csv.gz"):
        frame.to_csv(name, index=False)
    matrices = sparse.csr_array(rows), sparse.dok_array(rows), torch.tensor(rows).bfloat16()
    pairs = [(given, LABELS) for given in matrices]
    files = ["keyed", "parts", "a.csv.zip", "a.csv.gz"]
    for given in (*files, *pairs, pa.table(frame), frame.to_dict("list"), frame.to_dict("records")):
        items = read(given, labelled=True)
        assert np.array_equal(items.content.astype(float), rows)
        assert items.labels.tolist() == LABELS.tolist()
    (tmp_path / "parts/part-2.csv").rename("parts/target.csv")
    with pytest.raises(AcclimateError, match=r"target\.csv"):
        read("parts", labelled=True)


def test_list_cells_are_told_apart():
    vectors = np.zeros((2, 2000))
    vectors[1, 1000] = 1
    frame = pd.DataFrame({"embedding": list(vectors), "tags": [["a"], ["a"]], "blob": b"\xff"})
    for given in (frame, frame.astype({"embedding": pd.ArrowDtype(pa.list_(pa.float64()))})):
        assert len(set(read(given, labelled=False).keys)) == 2


def test_repeated_names_beside_separate_labels_are_refused():
    with pytest.raises(AcclimateError, match="2 columns named 'a'"):
        read((pd.DataFrame(np.eye(2), columns=["a", "a"]), [0, 1]), labelled=True)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["1", "1.0", "2.0"], ["1", "1", "2.0"]),
        (list(torch.tensor([0, 1, 1])), ["0", "1", "1"]),
        (torch.tensor([[0], [1], [1]]), ["0", "1", "1"]),
        (pa.array([["a"], ["b"], ["a"]]), ["a", "b", "a"]),
    ],
)
def test_labels_of_any_type(labels, names):
    assert read((IMAGES, labels), labelled=True).labels.tolist() == names


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([["a"], ["a", "b"]] * 20, "one label"),
        (np.eye(40), "one label"),
    ],
)
def test_labels_that_are_not_classes_are_refused(labels, cause):
    with pytest.raises(AcclimateError, match=cause):
        read_dataset((np.zeros((40, 2)), labels), None)


def test_classes_that_differ_in_case_are_named(capsys):
    read_dataset((IMAGES, ["Cat", "cat", "dog"]), None)
    assert "'Cat', 'cat'" in capsys.readouterr().err


def test_swapped_headers_are_other_data(table_run, tables):
    run = shutil.copytree(table_run, "run")
    blob_tables()[1].rename(columns={"x0": "x1", "x1": "x0"}).to_csv("target.csv", index=False)
    with pytest.raises(AcclimateError, match="naming in the target has changed"):
        acclimate.adapt(tables[0], "target.csv", run)
    with open("run/run.json") as file:
        record = json.load(file)
    record["data"] = {role: record["data"][role] for role in ("source", "target")}
    with open("run/run.json", "w") as file:
        json.dump(record, file)
    assert acclimate.adapt(*tables, run).classes == ["cat", "dog", "eel", "fox"]


def test_training_works_under_inference_mode():
    def trained():
        return acclimate.adapt("images", recipe="erm", from_scratch=True, overrides=TINY)

    with torch.inference_mode():
        inside = trained()
    assert np.array_equal(inside.predict_proba(IMAGES), trained().predict_proba(IMAGES))


def test_an_npz_file_in_the_second_version_of_the_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file, file.open("features.npy", "w") as member:
        np.lib.format.write_array(member, np.eye(3), version=(2, 0))
    assert read(tmp_path / "a.npz", labelled=False).content.shape == (3, 3)


@pytest.mark.parametrize("name", ["toarray", "to_pandas", "getbands", "detach"])
def test_a_column_may_be_named_like_another_librarys_method(name):
    assert list(read(pd.DataFrame({name: [1, 2]}), labelled=False).content) == [name]
