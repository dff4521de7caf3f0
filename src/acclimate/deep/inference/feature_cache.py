"""A pretrained encoder's features on disk, by its weights, its runtime and each item's content."""

import sqlite3
import zlib
from contextlib import closing

import numpy as np

from acclimate.runtime.acceleration import EAGER, Runtime
from acclimate.runtime.cache import cache_folder
from acclimate.runtime.progress import warn


class FeatureCache:
    """A cache that fails only costs time: it warns once and then holds nothing."""

    def __init__(self, identity: str, runtime: Runtime) -> None:
        name = identity if runtime == EAGER else f"{identity}-{runtime}"
        self.path, self.usable = cache_folder("features") / f"{name}.sqlite", True

    def _run(self, statement: str, rows: list[tuple[object, ...]]) -> list[tuple[int, bytes, int]]:
        if not self.usable:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features (key INTEGER PRIMARY KEY, vector, "
                    "checksum)"
                )
                return [found for row in rows for found in database.execute(statement, row)]
        except (sqlite3.Error, OSError) as error:
            self.usable = False
            warn(f"Not using the feature cache {self.path} ({error}). It is safe to delete.")
            return []

    def fill(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Copy known rows into `features`, and return the positions still missing."""
        signed = keys.view(np.int64).tolist()
        found = self._run("SELECT * FROM features WHERE key = ?", [(key,) for key in signed])
        intact = {
            key: vector
            for key, vector, checksum in found
            if isinstance(vector, bytes) and zlib.crc32(vector) == checksum
        }
        missing = []
        for position, key in enumerate(signed):
            if key in intact:
                features[position] = np.frombuffer(intact[key], np.float32)
            else:
                missing.append(position)
        return np.array(missing, np.int64)

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        rows: list[tuple[object, ...]] = [
            (key, vector.tobytes(), zlib.crc32(vector.tobytes()))
            for key, vector in zip(keys.view(np.int64).tolist(), features, strict=True)
        ]
        self._run("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)
