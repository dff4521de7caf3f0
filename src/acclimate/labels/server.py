"""The local server behind the labelling page.

Any web page that the user has open can send requests to this machine. So every request must carry
the token of the address that was printed, name this machine as its host, and come from no other
origin.
"""

import hmac
import json
import secrets
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from acclimate.compute import listening_socket
from acclimate.console import in_background, overheard, say, warn
from acclimate.errors import AcclimateError
from acclimate.labels.live import ItemQueue, Question
from acclimate.report import html
from acclimate.report.steps import updated_folder
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

HOST = "127.0.0.1"
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
MOST_BODY_BYTES = 65_536
MOVED = (
    "The run's folder has been moved or deleted, so this was not stored. Stop acclimate label, and "
    "start it again with the folder's new name."
)
FROM_THE_TARGET = "This item is from the run's own target, which the batch is compared with."


class _Answer(BaseModel):
    id: str
    label: str
    seen: str = ""
    """The item's answer as the page knows it."""


class Page:
    """Answers the page's requests. Each method runs in a thread, and may take its time."""

    def __init__(self, run: Run, question: Question, update: Callable[[Run], None]) -> None:
        self.run, self.question, self._update = run, question, update
        self.token = secrets.token_urlsafe(24)
        self._writing, self._measuring = threading.Lock(), threading.Lock()
        # A crash may have left labels that the summary does not show yet.
        self._is_recorded, self._tone = False, "open"
        self._updated: Future[Run] | None = None
        self._stage, self._has_new_labels = "", True

    def _items(self) -> list[dict[str, str]]:
        """List the labelled items and the next ones, under ids that reveal no file name."""
        record, answered, waiting = LabelRecord(self.run), dict[str, str](), []
        for number, queue in enumerate(self.question.queues):
            answers, places = queue.listed(queue.labels_in(record))
            answered |= {f"{number}-{place}": answer for place, answer in answers.items()}
            waiting.append([f"{number}-{place}" for place in places])
        listed = answered | dict.fromkeys(waiting[self.question.asking] or waiting[0], "")
        return [{"id": key, "label": answer} for key, answer in listed.items()]

    def _find(self, key: str) -> tuple[int, ItemQueue, int]:
        """Return the number of an item's queue, that queue, and the item's place in it."""
        with suppress(ValueError, IndexError):
            number, place = map(int, key.split("-"))
            if place < len((queue := self.question.queues[number]).ids):
                return number, queue, place
        raise AcclimateError("There is no such item. Reload the page.")

    def page(self, request: Request, body: bytes) -> str:
        files = self.question.queues[0].files
        settings = files.page_values(files.choices) | {"token": self.token, "items": self._items()}
        about = {"name": self.run.folder.resolve().name, "subject": self.question.subject}
        return html.filled("label.html", is_served=True, settings=settings, cards=[], **about)

    def item(self, request: Request, body: bytes) -> dict[str, Any]:
        number, queue, place = self._find(request.query_params.get("id", ""))
        return {"html": queue.card(place, FROM_THE_TARGET if number else "")}

    def label(self, request: Request, body: bytes) -> dict[str, Any]:
        answer = _Answer.model_validate_json(body)
        number, queue, place = self._find(answer.id)
        with self._writing:
            is_stored = queue.answer(place, answer.label, answer.seen)
            self._is_recorded, self._has_new_labels = False, True
        if not answer.label:  # The item that was taken back is shown again.
            self.question.asking = number
        return {"items": self._items(), "isStored": is_stored}

    def findings(self, request: Request, body: bytes) -> dict[str, Any]:
        with self._measuring:
            found = self.question.findings()
            if found.tone != self._tone:
                self._tone = found.tone
                with self._writing:
                    self.question.record(with_report=False)
        shown = html.filled("findings.html", findings=found)
        return {"html": shown, "brief": found.headline, "tone": found.tone, "items": self._items()}

    def record(self, *_: object) -> dict[str, Any]:
        """Bring the run's summary and report up to date. That is too slow to do for each label."""
        with self._measuring, self._writing:
            if not self._is_recorded:
                self.question.record()
                self._is_recorded = True
        return {}

    def start_update(self, request: Request, body: bytes) -> dict[str, Any]:
        with self._writing:
            if not self._updated or (self._updated.done() and self._has_new_labels):
                self._stage, self._has_new_labels = "Starting.", False
                self._updated = in_background(self._updated_run)
        return self.update_progress(request, body)

    def _updated_run(self) -> Run:
        out = Run(updated_folder(self.run))
        try:
            self.record()
            with overheard(lambda message: setattr(self, "_stage", message)):
                self._update(out)
        except BaseException:
            self._has_new_labels = True  # So that the button tries again.
            raise
        say(f"The updated run is in {out.folder}, and its report is {out / 'report.html'}.")
        return out

    def update_progress(self, request: Request, body: bytes) -> dict[str, Any]:
        is_done = bool(self._updated and self._updated.done() and self._updated.result())
        return {"isDone": is_done, "stage": self._stage}

    @property
    def updated(self) -> Run | None:
        """The run that the last update made, if it has finished."""
        latest = self._updated
        return latest.result() if latest and latest.done() and not latest.exception() else None

    def report(self, request: Request, body: bytes) -> str:
        self.record()
        run = (self.updated if request.query_params.get("of") == "updated" else None) or self.run
        return (run / "report.html").read_text("utf-8")


def _refusal(request: Request, token: str) -> str | None:
    """Return why the request is not from the user's own page, or None if it is."""
    host, given = request.headers.get("host", ""), request.query_params.get("token", "")
    # Any port will do, since the user may have forwarded it from another machine.
    if host.partition(":")[0] not in (HOST, "localhost"):
        return f"This page is served to {HOST} only."
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "Requests from other pages are refused."
    if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        return "Open the full address that acclimate label printed, including its token."
    return None


def build_app(page: Page) -> Starlette:
    def route(method: str, path: str, answer: Callable[[Request, bytes], object]) -> Route:
        async def respond(request: Request) -> Response:
            if refusal := _refusal(request, page.token):
                return PlainTextResponse(refusal, 403, HEADERS)
            if not page.run.finished:
                return PlainTextResponse(MOVED, 400, HEADERS)
            size = int(request.headers.get("content-length", 0))
            if size > MOST_BODY_BYTES or "transfer-encoding" in request.headers:
                return PlainTextResponse("That is too long for a label.", 413, HEADERS)
            try:
                content = await run_in_threadpool(answer, request, await request.body())
            except ValidationError:
                return PlainTextResponse("A label needs an id and a text.", 400, HEADERS)
            except (AcclimateError, OSError) as error:
                return PlainTextResponse(str(error).encode(errors="replace"), 400, HEADERS)
            if isinstance(content, str):
                return HTMLResponse(content.encode(errors="backslashreplace"), 200, HEADERS)
            return Response(json.dumps(content), 200, HEADERS, "application/json")

        return Route(path, respond, methods=[method])

    routes = [
        route("GET", "/", page.page),
        route("GET", "/item", page.item),
        route("POST", "/label", page.label),
        route("GET", "/findings", page.findings),
        route("POST", "/record", page.record),
        route("POST", "/update", page.start_update),
        route("GET", "/update", page.update_progress),
        route("GET", "/report", page.report),
    ]
    return Starlette(routes=routes)


@contextmanager
def serving(page: Page, port: int) -> Iterator[str]:
    """Serve the page for a block, and yield its address.

    The server has a thread of its own, since a notebook's main thread already runs an event loop.
    """
    with listening_socket(HOST, port, "--port") as listening:
        config = uvicorn.Config(build_app(page), ws="none", lifespan="off", log_config=None)
        server = uvicorn.Server(config)
        running = in_background(partial(server.run, [listening]))
        try:
            yield f"http://{HOST}:{listening.getsockname()[1]}/?token={page.token}"
        finally:
            server.should_exit = True
            running.result()


def serve_until_stopped(page: Page, port: int, opens_browser: bool) -> None:
    """Print the page's address, and serve it until Ctrl-C."""
    with suppress(KeyboardInterrupt), serving(page, port) as address:
        print(address, flush=True)
        say("Open that address to label items. Each label is stored at once. Press Ctrl-C to stop.")
        if opens_browser:  # A browser in the terminal would block until it is closed.
            in_background(partial(webbrowser.open, address))
        while True:
            time.sleep(1)
    try:
        page.record()
    except AcclimateError as error:
        warn(str(error))
