"""What holds for every route: a request id, the API key, the error body, and cancellation when the client leaves."""

import asyncio
import secrets
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.errors import Unauthorized
from baton.server.errors import error_response
from baton.server.playground import PAGES

OPEN_PATHS = {
    *PAGES,
    "/health",
    "/health/live",
    "/docs",
    "/openapi.json",
    "/v1/audio/voices",
}  # Open WebUI asks for voices without a key


class Frame:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_begun = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                MutableHeaders(scope=message)["x-request-id"] = uuid.uuid4().hex
            await send(message)

        try:
            self._check_key(scope)
            await _until_disconnect(self._app, scope, receive, send_with_id)
        except Exception as error:
            if has_begun:
                raise
            await error_response(error)(scope, receive, send_with_id)

    def _check_key(self, scope: Scope) -> None:
        if self._api_key is None or scope["path"] in OPEN_PATHS:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()):
            raise Unauthorized("Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def _until_disconnect(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs `app`, and cancels it if the client leaves, even while it is sending nothing."""
    messages: asyncio.Queue[Message] = asyncio.Queue(1)

    async def watch() -> None:
        while (message := await receive())["type"] != "http.disconnect":
            await messages.put(message)

    work, watcher = asyncio.ensure_future(app(scope, messages.get, send)), asyncio.create_task(watch())
    try:
        await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()
