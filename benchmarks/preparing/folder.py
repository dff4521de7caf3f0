"""Fetching a set, putting it in its place, and keeping the indexes true."""

import json
import shutil
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from preparing import media, regression, tables, texts

SETS = tomllib.loads(Path(__file__).with_name("sets.toml").read_text("utf-8"))
PREPARERS = tables.PREPARERS | regression.PREPARERS | texts.PREPARERS | media.PREPARERS
"""Each takes the folder of a set's original files, and the empty folder to write it into."""
NOT_INDEXED = ("downloads", "home", "contents")


def download(address, folder):
    """A file that is already there is used, so one may also be fetched by hand."""
    file = folder / address.rpartition("/")[2]
    if not file.exists():
        print(f"Fetching {address}", flush=True)
        partial = file.with_name(f"{file.name}.part")
        try:
            with urllib.request.urlopen(address, timeout=60) as reply, partial.open("wb") as out:
                shutil.copyfileobj(reply, out)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OSError(f"{address} gave {error}. Fetch it yourself, as {file}.") from error
        partial.replace(file)
    return file


def unpack(file, folder):
    if file.name.endswith(".tar.gz"):
        shutil.unpack_archive(file, folder, filter="data")
    elif file.suffix == ".zip":
        shutil.unpack_archive(file, folder)
    else:
        shutil.copy(file, folder)


def prepare(name, data):
    """The set appears whole or not at all."""
    downloads = data / "downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as scratch:
        originals, made = Path(scratch, "originals"), Path(scratch, "made")
        originals.mkdir()
        made.mkdir()
        for address in SETS[name].get("downloads", []):
            unpack(download(address, downloads), originals)
        PREPARERS[name](originals, made)
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        made.rename(data / name)


def write_indexes(data):
    """Benchmarks run on the sets that an index lists, which are those present."""
    indexes = {}
    for name, facts in SETS.items():
        if "pairs" in facts and (data / name).exists():
            entry = {key: value for key, value in facts.items() if key not in NOT_INDEXED}
            entry = {"set": Path(name).name, "positive": None} | entry
            indexes.setdefault((data / name).parent, []).append(entry)
    for folder, entries in indexes.items():
        file = folder / "index.json"
        listed = json.loads(file.read_text("utf-8")) if file.exists() else []
        known = {entry["set"] for entry in listed}  # The user's own entries stay.
        if new := [entry for entry in entries if entry["set"] not in known]:
            file.write_text(json.dumps(listed + new, indent=1) + "\n", "utf-8")


def prepare_all(data, names):
    """Returns whether all that can be fetched is there. One failure does not stop the others."""
    is_whole = True
    for name in names or SETS:
        if (data / name).exists():
            print(f"{name}: present")
        elif name not in PREPARERS:
            print(f"{name}: make it by hand. {SETS[name]['contents']}. From: {SETS[name]['home']}")
        else:
            try:
                prepare(name, data)
                print(f"{name}: prepared", flush=True)
            except (OSError, ValueError, KeyError, RuntimeError) as error:
                print(f"{name}: FAILED. {type(error).__name__}: {error}", flush=True)
                is_whole = False
    write_indexes(data)
    return is_whole
