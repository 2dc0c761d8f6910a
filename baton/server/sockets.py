"""The limits of a request, for a WebSocket: each message counts as a body until the route asks for the next."""

import asyncio
from contextlib import ExitStack, suppress

from starlette.types import Message, Receive, Scope, Send

from baton.errors import ApiError, TimedOut, TooLarge
from baton.server.errors import error_response
from baton.server.pipelines.context import RequestContext

CLOSE_CODES = {413: 1009, 429: 1013, 500: 1011}  # "message too big", "try again later" and "internal error"
POLICY_VIOLATION = 1008
LONGEST_REASON = 123  # bytes


class Socket:
    def __init__(self, request: RequestContext, receive: Receive, send: Send) -> None:
        self._request, self._receive, self._send = request, receive, send
        self._last_message = request.held.enter_context(ExitStack())
        self._is_open = False

    async def receive(self) -> Message:
        limits = self._request.limits
        self._last_message.close()
        try:
            async with asyncio.timeout(limits.silence_seconds):
                message = await self._receive()
        except TimeoutError:
            raise TimedOut(f"No message came for {limits.silence_seconds:g} seconds.") from None
        size = len(message.get("bytes") or (message.get("text") or "").encode())
        if size > limits.body_bytes:
            raise TooLarge(f"A message is larger than the limit of {limits.body_bytes:,} bytes.")
        self._last_message.enter_context(self._request.holding_bytes(size))
        return message

    async def send(self, message: Message) -> None:
        self._is_open |= message["type"] == "websocket.accept"
        async with asyncio.timeout(self._request.limits.silence_seconds):  # `wait_for` can swallow a cancellation
            await self._send(message)

    async def refuse(self, scope: Scope, error: ApiError) -> None:
        """Ends the connection: with the error's HTTP answer if the handshake allows, or with a code and a reason."""
        if not self._is_open and "websocket.http.response" in scope.get("extensions", {}):
            return await error_response(error)(scope, self._receive, self._send)
        reason = error.message.encode()[:LONGEST_REASON].decode(errors="ignore")
        code = CLOSE_CODES.get(error.status, POLICY_VIOLATION)
        with suppress(OSError, RuntimeError):  # the client has gone meanwhile
            await self._send({"type": "websocket.close", "code": code, "reason": reason})
