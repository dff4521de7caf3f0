"""The HTTP server: its limits on slow clients, its routes, and starting its processes."""

import asyncio
import csv
import hmac
import ipaddress
import json
import os
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from importlib.metadata import version
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from acclimate.compute import listening_socket
from acclimate.console import plain_warnings, say, warn
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.requests import JSON, Body, Row, UnsupportedType
from acclimate.deploy.serve.service import SHARED_FOLDER, Options, Service
from acclimate.deploy.serve.watch import watching
from acclimate.errors import AcclimateError

PATIENCE_SECONDS = 20
"""How long a client may pause, or lag behind the slowest rate that is allowed."""
SLOWEST_BYTES_PER_SECOND = 10_000
SMALL_BYTES = 65_536
"""The size limit for a request's headers. A body up to this size never waits for larger ones."""
LARGEST_BODIES_AT_ONCE = 4
MOST_WAITING = 100
SECONDS_TO_WAIT = 2 * PATIENCE_SECONDS
"""How long a large body waits for memory. A stalled upload gives up its memory sooner."""
SECONDS_TO_FINISH = SECONDS_TO_WAIT + PATIENCE_SECONDS
"""How long open requests get after SIGTERM. A client that stalls must not keep the server up."""
SECONDS_TO_START = 120
"""How long a worker may ignore uvicorn's health check, as it does while it imports torch."""
TOKEN = "ACCLIMATE_TOKEN"
OPTIONS = "_ACCLIMATE_SERVING"
"""The environment variable in which workers get their options."""
THREADS = 2
"""Python runs one thread at a time, but a second lets small requests overtake a large one."""
ERROR_CODES = {
    401: "UNAUTHENTICATED",
    404: "ENDPOINT_NOT_FOUND",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}
"""MLflow's names. Any other mistake is a BAD_REQUEST."""


# Bounds on the time and the memory that a slow or stalled client can take.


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

    def data_received(self, data: bytes | memoryview) -> None:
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


async def _next_chunk(stream: AsyncIterator[bytes], deadline: float) -> bytes:
    """Return the next part of a body, which is empty at its end."""
    try:
        async with asyncio.timeout_at(deadline):
            return await anext(stream, b"")
    except TimeoutError:
        message = "The body of the request stopped arriving, or arrived too slowly."
        raise HTTPException(408, message, {"Connection": "close"}) from None


class Uploads:
    """Limits the memory that one worker uses for bodies. Over the limit, new ones wait unread."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._room = most_bytes, LARGEST_BODIES_AT_ONCE * most_bytes
        self._waiting, self._released = 0, asyncio.Condition()

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            problem = f"The body is over the limit of {self._most_bytes / 1e6:g} MB."
            raise HTTPException(413, f"{problem} Send fewer items, or raise --max-body-mb.")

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
        """Yield the chunks of a body, and keep its memory reserved until the block ends.

        If Content-Length is too large, the body is refused unread. Otherwise its size is checked
        as it arrives.
        """
        self._check_size(stated := int(request.headers.get("content-length", 0)))
        reserved, now = 0, asyncio.get_running_loop().time

        async def chunks() -> AsyncGenerator[bytes, None]:
            nonlocal reserved
            stream, size, deadline = request.stream(), 0, now() + PATIENCE_SECONDS
            while chunk := await _next_chunk(stream, deadline):
                earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                deadline = min(now() + PATIENCE_SECONDS, deadline + earned)
                self._check_size(size := size + len(chunk))
                if size > SMALL_BYTES and not reserved:
                    await self._reserve(stated or self._most_bytes)
                    reserved, deadline = stated or self._most_bytes, now() + PATIENCE_SECONDS
                yield chunk

        try:
            yield chunks()
        finally:
            if reserved:
                self._room += reserved
                async with self._released:
                    self._released.notify_all()


class Gatherer:
    """Answers all the single rows that are waiting at once. It never waits for more to come."""

    def __init__(self, answer: Callable[[list[Row]], Awaitable[list[bytes]]]) -> None:
        self._answer = answer
        self._waiting: list[tuple[Row, asyncio.Future[bytes | None]]] = []
        self._work: asyncio.Task[None] | None = None

    def add(self, row: Row) -> Awaitable[bytes | None]:
        """Return the row's future answer. It is None if the batch fails: then ask for it alone."""
        self._waiting.append((row, answer := asyncio.get_running_loop().create_future()))
        self._work = self._work or asyncio.create_task(self._answer_all())
        return answer

    async def _answer_all(self) -> None:
        while self._waiting:
            # Requests that are already at the sockets take three turns of the loop to get here.
            for _ in range(3):
                await asyncio.sleep(0)
            batch, self._waiting, answers = self._waiting, [], list[Any]()
            with suppress(Exception):
                answers = await self._answer([row for row, _ in batch])
            for (_, promised), answer in zip_longest(batch, answers):
                if not promised.cancelled():
                    promised.set_result(answer)
        self._work = None


# The routes, and the HTTP status of everything that can go wrong.


def _refusal(code: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    content = {"error_code": ERROR_CODES.get(code, "BAD_REQUEST"), "message": message}
    return Response(json.dumps(content), code, headers, JSON)


def _on_http_error(request: Request, error: Any) -> Response:
    return _refusal(error.status_code, error.detail, error.headers)


def warn_if_open(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not os.environ.get(TOKEN, "").strip():
        warn(
            f"There is no authentication, and other machines can reach {address}. To require a "
            f"bearer token, set the environment variable {TOKEN}."
        )


def _check_token(request: Request, token: str) -> None:
    if not token:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
    if not (is_right and scheme.lower() == "bearer"):
        message = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _body(request: Request, chunks: AsyncGenerator[bytes, None], most_bytes: int) -> Body:
    content_type = request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        return Body(content_type, b"".join([chunk async for chunk in chunks]))
    parser = MultiPartParser(request.headers, chunks)
    parser.spool_max_size = most_bytes  # In memory, where a full disk cannot matter.
    try:
        parts = (await parser.parse()).multi_items()
    except (MultiPartException, ValueError) as error:
        raise AcclimateError(f"The upload is malformed: {error}") from error
    files = [part for _, part in parts if isinstance(part, UploadFile)]
    if len(files) < len(parts):
        raise AcclimateError("Every part of an upload must be a file, as with curl -F file=@NAME.")
    return Body.of([await file.read() for file in files])


def build_app(options: Options, endpoint: Endpoint) -> ASGIApp:
    service, token = Service(options, endpoint), os.environ.get(TOKEN, "").strip()
    threads, uploads = ThreadPoolExecutor(THREADS), Uploads(options.most_body_bytes)
    csv.field_size_limit(min(options.most_body_bytes, 2**31 - 1))  # A cell may hold an image.

    async def answer_rows(rows: list[Row]) -> list[bytes]:
        if options.watch:  # Storing them may wait for the disk.
            return await asyncio.wrap_future(threads.submit(service.answer_rows, rows))
        return service.answer_rows(rows)  # That is quicker than handing them to a thread.

    gatherer = Gatherer(answer_rows)

    async def invocations(request: Request) -> Response:
        began = time.perf_counter()
        try:
            _check_token(request, token)
            async with uploads.receiving(request) as chunks:
                body = await _body(request, chunks, options.most_body_bytes)
                answer = await gatherer.add(row) if (row := service.single_row(body)) else None
                answer = answer or await asyncio.wrap_future(threads.submit(service.answer, body))
            response = Response(answer, media_type=JSON)
        except HTTPException as error:
            response = _on_http_error(request, error)
        except AcclimateError as error:
            response = _refusal(415 if isinstance(error, UnsupportedType) else 400, str(error))
        except ClientDisconnect:
            response = _refusal(400, "The connection closed before the whole body had arrived.")
        except Exception as error:
            service.log.fault(error)
            response = _refusal(500, "The model failed on this request. See the server's log.")
        service.count_request(response.status_code, time.perf_counter() - began)
        return response

    async def ping(request: Request) -> Response:
        if service.is_broken and not await run_in_threadpool(service.try_model):
            return _refusal(503, "The model cannot answer. The server's log says why.")
        return Response("\n", media_type=JSON)

    def guarded(path: str, content: Callable[[], str | bytes], media_type: str = JSON) -> Route:
        def answer(request: Request) -> Response:  # Starlette runs it in a thread.
            _check_token(request, token)
            return Response(content(), media_type=media_type)

        return Route(path, answer)

    routes = [
        Route("/invocations", invocations, methods=["POST"]),
        Route("/ping", ping),
        Route("/health", ping),
        guarded("/version", lambda: version("acclimate")),
        guarded("/status", lambda: json.dumps(service.status())),
        guarded("/metrics", service.metrics, CONTENT_TYPE_LATEST),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _on_http_error})

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """Skip the router for predictions. Its layers would take a tenth of a request's time."""
        if (scope.get("method"), scope.get("path")) != ("POST", "/invocations"):
            return await app(scope, receive, send)
        await (await invocations(Request(scope, receive)))(scope, receive, send)

    return dispatch


# Starting the server. With several workers, each is a process that uvicorn starts.

_while_working = ExitStack()


def _share_with_workers(options: Options, workers: int, running: ExitStack) -> None:
    """Put the options, each worker's share of the cores and a folder into the environment.

    The workers' counts are mapped files in that folder. It is in memory where that is possible,
    since a mapped file on a full disk would end its worker.
    """
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
    shared = {OPTIONS: TypeAdapter(Options).dump_json(options).decode(), "OMP_NUM_THREADS": threads}
    folder = running.enter_context(tempfile.TemporaryDirectory(prefix="acclimate-", dir=parent))
    running.enter_context(patch.dict(os.environ, shared | {SHARED_FOLDER: folder}))


def worker_app() -> ASGIApp:
    _while_working.enter_context(plain_warnings())
    options = TypeAdapter(Options).validate_json(os.environ[OPTIONS])
    return build_app(options, options.endpoint())


def run_server(options: Options, endpoint: Endpoint, host: str, port: int, workers: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    with ExitStack() as running:
        listening = running.enter_context(listening_socket(host, port, "--host or --port"))
        address, port = listening.getsockname()[:2]
        warn_if_open(address)
        if watch := options.watch:
            running.enter_context(watching(watch))
            say(f"Monitoring batches of {watch.every:,} items, which are stored in {watch.folder}.")
        if workers > 1:
            _share_with_workers(options, workers, running)
        served = f"{__name__}:worker_app" if workers > 1 else build_app(options, endpoint)
        shown = f"[{address}]" if ":" in address else address
        say(f"Serving {options.run} at http://{shown}:{port}/invocations. Ctrl-C stops it.")
        if os.name == "nt":  # There uvicorn cannot take over a socket, and binds its own.
            listening.close()
        uvicorn.run(
            served,
            host=address,
            port=port,
            fd=None if os.name == "nt" else listening.fileno(),
            http=Connection,
            ws="none",
            workers=workers,
            factory=workers > 1,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=SECONDS_TO_FINISH,
            timeout_worker_healthcheck=SECONDS_TO_START,
        )
