"""What holds for every route: a request id, the API key, the limits of a body, and the end when the client leaves."""

import asyncio
import secrets
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.config import Config
from baton.errors import TimedOut, TooLarge, Unauthorized
from baton.server.admission import Queue
from baton.server.errors import error_response
from baton.server.playground import PAGES
from baton.server.visit import Visit

OPEN_PATHS = {*PAGES, "/health", "/health/live", "/v1/audio/voices"}  # Open WebUI asks for voices without a key


class Frame:
    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app, self._limits = app, config.limits
        self._keys = [key.encode() for key in config.keys]
        self._queues: dict[str, Queue] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        visit = scope["visit"] = Visit(uuid.uuid4().hex, self._limits, self._queues)
        exchange = _Exchange(visit, receive, send)
        with visit.held:
            try:
                headers = Headers(scope=scope)
                self._check_key(scope["path"], headers)
                exchange.check_size(int(headers.get("content-length", 0)))
                await exchange.run(self._app, scope)
            except Exception as error:
                if exchange.status:
                    raise
                await error_response(error)(scope, receive, exchange.send)

    def _check_key(self, path: str, headers: Headers) -> None:
        if not self._keys or path in OPEN_PATHS:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not sum(
            secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys
        ):
            raise Unauthorized("Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")


class _Exchange:
    """A client that stops sending or reading is given the same time as a stage that gives no output."""

    def __init__(self, visit: Visit, receive: Receive, send: Send) -> None:
        self.status = 0
        self._visit, self._receive, self._send = visit, receive, send
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        self._size = 0

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        """Cancels `app` if the client leaves, even while it is sending nothing."""
        work, watcher = asyncio.ensure_future(app(scope, self._read, self.send)), asyncio.create_task(self._watch())
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message)["x-request-id"] = self._visit.id
        async with asyncio.timeout(self._visit.limits.silence_seconds):
            await self._send(message)

    def check_size(self, size: int) -> None:
        if size > (most := self._visit.limits.body_bytes):
            raise TooLarge(f"The body is larger than the limit of {most:,} bytes.", code="body_too_large")

    async def _watch(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            await self._messages.put(message)

    async def _read(self) -> Message:
        try:
            message = await asyncio.wait_for(self._messages.get(), self._visit.limits.silence_seconds)
        except TimeoutError:
            raise TimedOut("The rest of the request's body did not come.") from None
        self._size += (size := len(message.get("body", b"")))
        self.check_size(self._size)
        self._visit.hold_bytes(size)
        return message
