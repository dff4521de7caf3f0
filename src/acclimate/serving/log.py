"""What the server's log says of requests. It holds no client's values, and does not repeat."""

import re
import threading
import time
import traceback
from collections.abc import Iterable

from acclimate.runtime.progress import say, warn
from acclimate.serving.trial import is_code_fault

SECONDS_BETWEEN_REPEATS, MOST_ENTRIES = 600, 20
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""", re.DOTALL)


class RequestLog:
    def __init__(self, names: Iterable[str]) -> None:
        """`names` are the model's own columns and classes, which alone may be quoted."""
        self._quotable, self._lock = set(map(repr, names)), threading.Lock()
        self._period, self._logged = 0, set[str]()

    def _masked(self, message: str) -> str:
        masked = _QUOTED.sub(lambda hit: hit[0] if hit[0] in self._quotable else "'...'", message)
        return " ".join(masked.split())

    def _is_news(self, kind: str) -> bool:
        with self._lock:
            if (period := int(time.monotonic() // SECONDS_BETWEEN_REPEATS)) != self._period:
                self._period, self._logged = period, set()
            if is_news := kind not in self._logged and len(self._logged) < MOST_ENTRIES:
                self._logged.add(kind)
            return is_news

    def warning(self, message: str) -> None:
        """Log a warning that a client got, unless one in the same words was logged lately."""
        if self._is_news(re.sub(r"[\W\d]", "", _QUOTED.sub("", message))):
            warn(f"A client was told: {self._masked(message)}")

    def fault(self, error: BaseException) -> None:
        error = error.__cause__ or error
        if self._is_news(places := "".join(traceback.format_tb(error.__traceback__))):
            message = str(error) if is_code_fault(error) else self._masked(str(error))
            say(f"A request failed:\n{places}{type(error).__name__}: {message}")
