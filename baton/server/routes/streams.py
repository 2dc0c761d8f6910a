"""Responses that are sent as they are made: plain bytes, and server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.server.errors import describe

KEEP_ALIVE = ": keep-alive\n\n"
KEEP_ALIVE_SECONDS = 10.0


def event(data: Any, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def tools_header(omits_tools: bool) -> dict[str, str]:
    """Tells a client that the model was not shown its tools."""
    return {"x-tools-offered": "false"} if omits_tools else {}


class ByteStream(Response):
    """A response in pieces. Its status waits for the first, so a failure before that is an ordinary error response.

    A later failure breaks the connection without the final chunk, so that no client takes a part for the whole.
    """

    def __init__(
        self, pieces: AsyncGenerator[Any, None], media_type: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **(headers or {})})
        self._pieces = pieces
        self._last_sent = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            first = await anext(self._pieces, b"")
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await self._send(send, first)
            await self._send_rest(send)
        await send({"type": "http.response.body"})

    async def _send_rest(self, send: Send) -> None:
        async for piece in self._pieces:
            await self._send(send, piece)

    async def _send(self, send: Send, piece: str | bytes) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": self.render(piece), "more_body": True})


class EventStream(ByteStream):
    """Server-sent events, with comments that keep the connection alive. A failure after the first event is the last."""

    def __init__(self, events: AsyncGenerator[str, None], headers: Mapping[str, str] | None = None) -> None:
        super().__init__(events, "text/event-stream", headers)

    async def _send_rest(self, send: Send) -> None:
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await super()._send_rest(send)
        except Exception as error:
            await self._send(send, event(describe(error)[1]))
        finally:
            keep_alive.cancel()

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._send(send, KEEP_ALIVE)
