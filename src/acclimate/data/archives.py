"""Unpacking archives and compressed files, within limits and only into a folder of our own."""

import bz2
import gzip
import hashlib
import lzma
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from acclimate.errors import AcclimateError
from acclimate.files import cache_folder

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
MAX_FILES = 1_000_000
MAX_BYTES = 100 * 10**9
MAX_RATIO = 200
"""Tables and pictures shrink far less than this; files made to fill a disk shrink more."""
ALWAYS_ALLOWED_BYTES = 200 * 10**6
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


def check_size(path: Path, size: int, files: int = 1) -> None:
    """Refuse `path` if it is known to unpack to `size` bytes in `files` files, or more."""
    limit = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * path.stat().st_size))
    if size > limit or files > MAX_FILES:
        passed = f"{limit / 1e6:,.0f} MB" if size > limit else f"{MAX_FILES:,} files"
        raise AcclimateError(
            f"Unpacked, {path} is over the limit of {passed}. If you trust it, unpack it yourself."
        )


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, RuntimeError) as error:  # zipfile raises the last for a password.
        raise AcclimateError(f"Cannot unpack {path}: {error}.") from error


@contextmanager
def decompressed(path: Path) -> Iterator[Path]:
    """The file itself or, for a name such as a.csv.gz, a scratch copy named a.csv."""
    if path.suffix.lower() not in COMPRESSIONS:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, path.stem)
        opener = COMPRESSIONS[path.suffix.lower()]
        with _explaining(path), opener(path) as packed, plain.open("wb") as file:
            while block := packed.read(1 << 22):
                check_size(path, file.tell() + len(block))
                file.write(block)
        yield plain


def _zip_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # zipfile never yields more of a member than its header declares.
        check_size(path, sum(member.file_size for member in members), len(members))
        for member in members:
            if not member.is_dir() and not stat.S_ISLNK(member.external_attr >> 16):
                with archive.open(member) as content:
                    yield member.filename, content


def _tar_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path) as archive:
        size = 0
        for count, member in enumerate(archive, 1):
            size += member.size
            check_size(path, size, count)
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content


def _place(name: str, folder: Path, archive: Path) -> Path:
    inside = PureWindowsPath(name)  # Understands both kinds of slash, and drive letters.
    if inside.anchor or ".." in inside.parts or any(Path(part).anchor for part in inside.parts):
        raise AcclimateError(f"{archive} holds {name!r}, which points outside the archive.")
    return folder.joinpath(*inside.parts)


def unpacked(path: Path) -> Path:
    """The archive's regular files, in the cache. Links and devices are never made."""
    with _explaining(path):
        with path.open("rb") as file:
            folder = cache_folder("archives") / hashlib.file_digest(file, "sha256").hexdigest()[:24]
        if folder.is_dir():
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            files = _zip_files(path) if path.suffix.lower() == ".zip" else _tar_files(path)
            (filling := Path(scratch, "files")).mkdir()
            for name, content in files:
                place = _place(name, filling, path)
                place.parent.mkdir(parents=True, exist_ok=True)
                with place.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
            try:
                filling.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process finished first.
                    raise
    return folder
