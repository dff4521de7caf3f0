import io
import shutil
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import TINY, flags, shape_images, write_folder

from acclimate import AcclimateError
from acclimate.modalities.files import Unreadable
from acclimate.modalities.images import formats as pixels
from acclimate.modalities.images.formats import ImageFormat, load_pixels
from acclimate.modalities.images.reader import conform, decode
from acclimate.modalities.reading import read

RAMP = np.tile(np.linspace(0, 255, 48).round().astype(np.uint8), (32, 1))
COLOUR = np.stack([RAMP, RAMP[:, ::-1], np.tile(RAMP[0, :32, None], (1, 48))], 2)


def saved(path, image, **options):
    image.save(path, **options)
    return decode(path).astype(int)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, np.fliplr), (3, lambda a: np.rot90(a, 2)), (6, np.rot90), (8, lambda a: np.rot90(a, -1))],
)
def test_exif_rotation_is_applied(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture = saved(tmp_path / "a.jpg", Image.fromarray(stored(COLOUR)), exif=exif, quality=98)
    assert np.abs(picture - COLOUR).mean() < 3


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.bmp", "RGB"),
        ("a.tiff", "CMYK"),
        ("a.jpg", "CMYK"),
        ("a.webp", "RGB"),
        ("a.gif", "P"),
        ("a.png", "P"),
    ],
)
def test_formats_and_modes_give_the_same_picture(tmp_path, name, mode):
    image = Image.fromarray(COLOUR)
    image = image.quantize() if mode == "P" else image.convert(mode)
    assert np.abs(saved(tmp_path / name, image) - COLOUR).mean() < 4


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_grey_keeps_its_tones(tmp_path, name, white):
    deep = (RAMP / 255 * white).round().astype(np.uint16)
    assert np.array_equal(saved(tmp_path / name, Image.fromarray(deep))[..., 0], RAMP)


def test_transparency_shows_white_and_only_the_first_frame_counts(tmp_path):
    clear = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    assert saved(tmp_path / "a.png", clear).min() == 255
    assert saved(tmp_path / "b.gif", Image.new("P", (8, 8), 0), transparency=0).min() == 255
    first, second = Image.new("L", (8, 8), 10), Image.new("L", (8, 8), 200)
    assert saved(tmp_path / "c.tiff", first, save_all=True, append_images=[second]).max() == 10


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    buffer = io.BytesIO()
    Image.new("L", (1, 1)).save(buffer, "png")
    header = b"IHDR" + struct.pack(">II", 10_000, 10_000) + buffer.getvalue()[24:29]
    content = (
        buffer.getvalue()[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + buffer.getvalue()[33:]
    )
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(Unreadable, match="over the limit"):
        decode(tmp_path / "a.png")


def test_a_long_strip_is_shrunk_along_its_length(tmp_path):
    Image.new("L", (40_000, 3), 90).save(tmp_path / "strip.png")
    pixels = decode(tmp_path / "strip.png")
    assert pixels.shape == (3, 10_000, 1) and (pixels == 90).all()


@pytest.mark.slow
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 3]),
    st.integers(0, 255),
)
def test_any_shape_conforms_and_keeps_a_flat_tone(height, width, channels, wanted, level):
    result = conform(np.full((1, height, width, channels), level, np.uint8), 16, wanted)
    assert result.shape == (1, 16, 16, wanted) and (result == level).all()


def test_folders_as_people_keep_them(tmp_path):
    root = tmp_path / "set"
    for name in (
        "cafe\u0301/deep/a b.JPG",
        "犬/x.PNG",
        "犬/._x.PNG",
        "__MACOSX/犬/x.png",
        "犬/.ipynb_checkpoints/x.png",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR).save(root / name)
    for name in (".DS_Store", "犬/Thumbs.db"):
        (root / name).write_text("clutter")
    (root / "linked").symlink_to(root / "犬")
    (root / "犬/loop").symlink_to(root)
    items = read(root, labelled=True)
    assert items.ids.tolist() == ["cafe\u0301/deep/a b.JPG", "linked/x.PNG", "犬/x.PNG"]
    assert items.labels.tolist() == ["caf\u00e9", "linked", "犬"]


@pytest.mark.slow
def test_unreadable_images_are_named_and_skipped_until_too_many(cli, folders, tmp_path):
    target = shutil.copytree(folders[1], tmp_path / "target")
    Image.fromarray(COLOUR).save(target / "cut.jpg")
    (target / "cut.jpg").write_bytes((target / "cut.jpg").read_bytes()[:-150])
    result = cli("adapt", folders[0], target, "--out", tmp_path / "run", *flags(TINY), ok=True)
    assert "1 of 46 images" in result.err and "cut.jpg" in result.err
    assert "cut.jpg" not in (tmp_path / "run/predictions.csv").read_text()
    for number in range(9):
        (target / f"empty{number}.png").touch()
    cli("adapt", folders[0], target, "--out", tmp_path / "other", *flags(TINY)).refused("too many")


def test_memory_cache_and_streaming_give_the_same_pixels(tmp_path, monkeypatch, capsys):
    items = read(write_folder(tmp_path / "set", *shape_images(9)), labelled=False)
    layout, index = ImageFormat(size=12, channels=3), np.array([7, 0, 3])
    expected = load_pixels(items, layout)[0][index]
    monkeypatch.setattr(pixels, "IN_MEMORY_BYTES", 0)
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    assert np.array_equal(load_pixels(items, layout)[0][index], expected)
    (file,) = (tmp_path / "cache").rglob("*.u8")
    file.write_bytes(bytes(file.stat().st_size))
    assert np.array_equal(load_pixels(items, layout)[0][index], expected)
    assert "damaged" in capsys.readouterr().err
    load_pixels(items.select(index), layout)
    monkeypatch.setenv("ACCLIMATE_CACHE_GB", "4e-6")
    load_pixels(items.select(np.arange(8)), layout)
    assert not file.exists()
    monkeypatch.setenv("ACCLIMATE_CACHE_GB", "0")
    streamed, _ = load_pixels(items, layout)
    assert np.array_equal(streamed[index], expected)
    items.content[7].write_bytes(b"")  # Nothing was kept, so the file is read again.
    with pytest.raises(AcclimateError, match="changed during the run"):
        streamed[index]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", features=np.array([[Trap(tmp_path / "ran")]]))
    with pytest.raises(AcclimateError, match="Python objects"):
        read(tmp_path / "a.npz", labelled=False)
    assert not (tmp_path / "ran").exists()


def test_float_or_channels_first_arrays_are_explained():
    for array in (np.zeros((4, 8, 8)), np.zeros((4, 3, 8, 8), np.uint8)):
        with pytest.raises(AcclimateError, match=r"must be uint8.*channels last"):
            read(array, labelled=False)
