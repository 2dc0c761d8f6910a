"""One request's messages to and from its client."""

import asyncio
import re
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.errors import ApiError, TimedOut, TooLarge
from baton.server.errors import describe, error_response
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.text_stream import DONE
from baton.server.routes.streams import event

LAST_EVENT = re.compile(rb"event: (\w+\.completed|response\.incomplete|speech\.audio\.done|transcript\.text\.done)\n")


class Exchange:
    """A client that stops sending or reading gets as long as a stage that gives no output."""

    def __init__(self, request: RequestContext, receive: Receive, send: Send) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}  # to add to the response
        self.is_whole = False  # the client has been sent all that it waits for, and may hang up
        self._request, self._receive, self._send = request, receive, send
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        self._interruption: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        self._received = 0
        self._unsent: int | None = None  # of a response that states its length
        self._has_events = self._is_stalled = False

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        """Runs `app`, and cancels it if the client leaves, even while it is sending nothing."""
        work, watcher = asyncio.ensure_future(app(scope, self._read, self.send)), asyncio.create_task(self._watch())
        ends: list[asyncio.Future[Any]] = [work, watcher, self._interruption]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
        elif self._interruption.done() and not self.is_whole:
            raise self._interruption.result()

    def interrupt(self, error: ApiError) -> None:
        """Has `run` raise this error. Any thread may call it, once."""
        self._interruption.get_loop().call_soon_threadsafe(self._interruption.set_result, error)

    async def fail(self, error: Exception, scope: Scope) -> None:
        """Tells the client of an error, in the way that is still open. If there is none, it raises the error."""
        if not self.status:
            return await error_response(error)(scope, self._receive, self.send)
        if self._is_stalled:
            raise error
        _, body = describe(error)
        if not self._has_events:
            raise error
        await self.send({"type": "http.response.body", "body": event(body).encode()})

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._begin(message)
        else:
            body = message.get("body", b"")
            if self._unsent is not None:
                self._unsent -= len(body)
            has_last_event = self._has_events and (body.endswith(DONE.encode()) or bool(LAST_EVENT.match(body)))
            self.is_whole |= not message.get("more_body") or self._unsent == 0 or has_last_event
        try:
            async with asyncio.timeout(self._request.limits.silence_seconds):
                await self._send(message)
        except TimeoutError:
            self._is_stalled = True
            raise

    def check_size(self, size: int) -> None:
        if size > (most := self._request.limits.body_bytes):
            raise TooLarge(f"The body is larger than the limit of {most:,} bytes.", code="body_too_large")

    def _begin(self, start: Message) -> None:
        self.status, headers = start["status"], MutableHeaders(scope=start)
        headers.update(self.headers)
        self._has_events = headers.get("content-type", "").startswith("text/event-stream")
        self._unsent = int(headers["content-length"]) if "content-length" in headers else None

    async def _watch(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            await self._messages.put(message)

    async def _read(self) -> Message:
        try:
            async with asyncio.timeout(self._request.limits.silence_seconds):
                message = await self._messages.get()
        except TimeoutError:
            raise TimedOut("The rest of the request's body did not come.") from None
        size = len(message.get("body", b""))
        self._received += size
        self.check_size(self._received)
        self._request.media.hold(size)
        return message
