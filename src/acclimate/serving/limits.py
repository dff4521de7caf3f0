"""Bounds on the time and the memory that a slow or stalled client can take from the server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from acclimate.serving.options import MEGABYTE

PATIENCE_SECONDS = 20.0
"""How long a client may pause, or lag behind the slowest rate that is allowed."""
SLOWEST_BYTES_PER_SECOND = 10_000
SMALL_BYTES = 65_536
"""The most for a request's headers. A body of this size never waits for larger ones."""
LARGEST_BODIES_AT_ONCE = 4
MOST_WAITING, SECONDS_TO_WAIT = 100, 40.0


class Connection(HttpToolsProtocol):
    """Ends a connection whose headers are late or endless, or whose client reads no answer.

    An application sees neither of those, and uvicorn has no limit for them.
    """

    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._end_if_stalled, unsent)

    def _end_if_stalled(self, unsent_before: int) -> None:
        if unsent := self.transport.get_write_buffer_size():
            is_moving = unsent_before - unsent >= SLOWEST_BYTES_PER_SECOND * PATIENCE_SECONDS
        else:  # A request whose headers have come is timed by `Uploads`.
            is_moving = self.cycle is not None and not self.cycle.response_complete
        if is_moving:
            self._start_timer()
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > SMALL_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too long.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_timer()


class Uploads:
    """The bodies that one worker holds. When they fill its room, further ones wait unread."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._room = most_bytes, LARGEST_BODIES_AT_ONCE * most_bytes
        self._waiting, self._released = 0, asyncio.Condition()

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            limit = f"{self._most_bytes / MEGABYTE:g} MB"
            advice = "Send fewer items, or raise --max-body-mb."
            raise HTTPException(413, f"The body is over the limit of {limit}. {advice}")

    async def _reserve(self, size: int) -> None:
        self._waiting += 1
        try:
            seconds = SECONDS_TO_WAIT if self._waiting <= MOST_WAITING else 0
            async with asyncio.timeout(seconds), self._released:
                await self._released.wait_for(lambda: size <= self._room)
                self._room -= size
        except TimeoutError:
            message = "The server is busy with other large requests. Send this one again later."
            raise HTTPException(503, message, {"Retry-After": "10"}) from None
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def receiving(self, request: Request) -> AsyncIterator[AsyncGenerator[bytes, None]]:
        """Yield the chunks of a body, whose room stays reserved until the block ends.

        A stated length that is too large is refused unread. Any other body is counted as it comes.
        """
        self._check_size(stated := int(request.headers.get("content-length", 0)))
        reserved, now = 0, asyncio.get_running_loop().time

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal reserved
            stream, size, seconds_left = request.stream(), 0, PATIENCE_SECONDS
            while True:
                began = now()
                try:
                    async with asyncio.timeout(seconds_left):
                        chunk = await anext(stream, None)
                except TimeoutError:
                    message = "The body stopped coming, or came too slowly."
                    raise HTTPException(408, message, {"Connection": "close"}) from None
                if chunk is None:
                    return
                earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                seconds_left = min(PATIENCE_SECONDS, seconds_left - (now() - began) + earned)
                self._check_size(size := size + len(chunk))
                if size > SMALL_BYTES and not reserved:
                    await self._reserve(stated or self._most_bytes)
                    reserved = stated or self._most_bytes
                yield chunk

        try:
            yield chunks()
        finally:
            if reserved:
                self._room += reserved
                async with self._released:
                    self._released.notify_all()
