"""Unpacking archives and compressed files, within limits and only into a folder of our own."""

import bz2
import gzip
import hashlib
import lzma
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.files import cache_folder

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_FILES = 1_000_000
MAX_BYTES = 100 * 10**9
MAX_RATIO = 200
"""Tables and images are compressed far less than this, unlike files made to fill a disk."""
ALWAYS_ALLOWED_BYTES = 200 * 10**6
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)
"""What the standard library raises for a packed file that is damaged."""


def _check_size(path: Path, size: int, files: int = 1) -> None:
    """Refuse `path` if unpacking `size` bytes in `files` files from it would pass a limit."""
    limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * path.stat().st_size))
    if size > limit or files > MAX_FILES:
        passed = f"{limit / 1e6:,.0f} MB" if size > limit else f"{MAX_FILES:,} files"
        raise AcclimateError(
            f"{path} is over the limit of {passed} when unpacked. If you trust it, unpack it first."
        )


def check_zip(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuse a zip file by its headers. zipfile never yields more than they declare."""
    _check_size(path, sum(member.file_size for member in archive.filelist), len(archive.filelist))


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, RuntimeError) as error:  # zipfile raises the last for a password.
        raise AcclimateError(f"Cannot unpack {path}: {error}.") from error


@contextmanager
def decompressed(path: Path) -> Iterator[Path]:
    """Yield the file itself or, for a name such as a.csv.gz, a scratch copy named a.csv."""
    if not (opener := COMPRESSIONS.get(path.suffix.lower())):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, path.stem)
        with _explaining_damage(path), opener(path) as packed, plain.open("wb") as file:
            while block := packed.read(1 << 22):
                _check_size(path, file.tell() + len(block))
                file.write(block)
        yield plain


def _safe_name(name: str, archive: Path) -> str:
    """Return a member's name with forward slashes, and refuse one that leads out of the folder."""
    inside = PureWindowsPath(name)  # Understands both kinds of slash, and drive letters.
    if inside.anchor or ".." in inside.parts or any(Path(part).anchor for part in inside.parts):
        raise AcclimateError(f"{archive} has a file {name!r}, which points outside the archive.")
    return inside.as_posix()


def _extract(path: Path, folder: Path) -> None:
    """Write the archive's regular files into `folder`. Links and devices are never made."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            check_zip(path, zipped)
            for entry in zipped.filelist:
                if not entry.is_dir() and not stat.S_ISLNK(entry.external_attr >> 16):
                    entry.filename = _safe_name(entry.filename, path)
                    zipped.extract(entry, folder)
        return
    with tarfile.open(path) as tar:
        size = 0
        for count, member in enumerate(tar, 1):
            size += member.size
            _check_size(path, size, count)
            if member.isfile():
                place = folder / _safe_name(member.name, path)
                place.parent.mkdir(parents=True, exist_ok=True)
                tar.makefile(member, place)


def unpacked(path: Path) -> Path:
    """Return the folder in the cache that holds the archive's files, unpacking it only once."""
    with _explaining_damage(path), path.open("rb") as file:
        folder = cache_folder("archives") / hashlib.file_digest(file, "sha256").hexdigest()[:24]
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
                (filling := Path(scratch, "files")).mkdir()
                _extract(path, filling)
                try:
                    filling.rename(folder)
                except OSError:
                    if not folder.is_dir():  # Otherwise another process finished first.
                        raise
    return folder
