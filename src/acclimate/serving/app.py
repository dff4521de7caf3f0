"""The routes, and the HTTP status of everything that can go wrong."""

import asyncio
import csv
import hmac
import json
import os
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from acclimate.errors import AcclimateError
from acclimate.predicting.requests import Endpoint
from acclimate.serving.limits import Uploads
from acclimate.serving.options import Options
from acclimate.serving.protocol import JSON, Body, UnsupportedType
from acclimate.serving.service import Service

TOKEN = "ACCLIMATE_TOKEN"
THREADS = 2
"""Python runs one at a time. A second lets single rows pass a large batch."""
ERROR_CODES = {
    401: "UNAUTHENTICATED",
    404: "ENDPOINT_NOT_FOUND",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}
"""MLflow's names. Any other mistake is a BAD_REQUEST."""


def _refusal(code: int, message: str, headers: dict[str, str] | None = None) -> Response:
    content = {"error_code": ERROR_CODES.get(code, "BAD_REQUEST"), "message": message}
    return Response(json.dumps(content), code, headers, JSON)


def _on_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _refusal(error.status_code, error.detail, dict(error.headers or {}))


def _check_token(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
    if token and not (is_right and scheme.lower() == "bearer"):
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
    return Body.of_files([await file.read() for file in files])


def build_app(options: Options, endpoint: Endpoint) -> Starlette:
    service, token = Service(options, endpoint), os.environ.get(TOKEN, "").strip()
    threads, uploads = ThreadPoolExecutor(THREADS), Uploads(options.most_body_bytes)
    csv.field_size_limit(min(options.most_body_bytes, 2**31 - 1))  # A cell may hold a picture.

    async def predictions(request: Request) -> Response:
        try:
            _check_token(request, token)
            async with uploads.receiving(request) as chunks:
                body = await _body(request, chunks, options.most_body_bytes)
                answer = await asyncio.wrap_future(threads.submit(service.answer, body))
            return Response(answer, media_type=JSON)
        except HTTPException as error:
            return _on_http_error(request, error)
        except AcclimateError as error:
            return _refusal(415 if isinstance(error, UnsupportedType) else 400, str(error))
        except ClientDisconnect:
            return _refusal(400, "The body was cut short.")
        except Exception as error:
            service.log.fault(error)
            return _refusal(500, "The model failed on this request. The server's log says where.")

    async def invocations(request: Request) -> Response:
        began = time.perf_counter()
        response = await predictions(request)
        service.metrics.count_request(response.status_code, time.perf_counter() - began)
        return response

    async def ping(request: Request) -> Response:
        if service.is_broken and not await run_in_threadpool(service.try_model):
            return _refusal(503, "The model cannot answer. The server's log says why.")
        return Response("\n", media_type=JSON)

    async def own_version(request: Request) -> Response:
        _check_token(request, token)
        return Response(version("acclimate"), media_type=JSON)

    async def status(request: Request) -> Response:
        _check_token(request, token)
        return Response(json.dumps(await run_in_threadpool(service.status)), media_type=JSON)

    async def metrics(request: Request) -> Response:
        _check_token(request, token)
        text = await run_in_threadpool(service.metrics.text)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/invocations", invocations, methods=["POST"]),
        Route("/ping", ping),
        Route("/health", ping),
        Route("/version", own_version),
        Route("/status", status),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _on_http_error})
