"""Server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.server.errors import describe

DONE = "data: [DONE]\n\n"
KEEP_ALIVE = ": keep-alive\n\n"
KEEP_ALIVE_SECONDS = 10.0


def event(data: Any, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class EventStream(Response):
    """A failure before the first event is an ordinary error response. A later one is the stream's last event."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._events = events
        self._last_sent = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            first = await anext(self._events)
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await self._send(send, first)
            keep_alive = asyncio.create_task(self._keep_alive(send))
            try:
                async for text in self._events:
                    await self._send(send, text)
            except Exception as error:
                await self._send(send, event(describe(error)[1]))
            finally:
                keep_alive.cancel()
        await send({"type": "http.response.body"})

    async def _send(self, send: Send, text: str) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._send(send, KEEP_ALIVE)
