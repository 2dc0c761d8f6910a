"""What holds for every route: an id, a record, who is let in, the limits of a body, and the end if a client leaves."""

import asyncio
import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Collection

from opentelemetry.trace import Span, StatusCode
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.config import Config
from baton.errors import ApiError, TimedOut, TooLarge
from baton.server.access import Access
from baton.server.errors import describe, error_response
from baton.server.media.fetch import Fetcher
from baton.server.metrics import Metrics
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.pages import PLAYGROUND
from baton.server.routes.streams import DONE
from baton.server.sockets import Socket
from baton.telemetry.traces import RequestTrace, traced

logger = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
LAST_EVENT = DONE.encode()
CLIENT_LEFT = 499  # as nginx calls it
OPEN_PATHS = {*PLAYGROUND, "/health", "/health/live", "/v1/audio/voices"}  # Open WebUI asks for voices without a key


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, config: Config, metrics: Metrics, routes: Collection[str], is_proxied: bool
    ) -> None:
        """If `is_proxied`, Serve's proxy gives each request an id, and puts it in the response itself."""
        self._app, self._metrics, self._routes, self._is_proxied = app, metrics, routes, is_proxied
        self._access, self._fetcher, self._queues = Access(config), Fetcher(config), Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, root = Headers(scope=scope), scope.get("root_path", "")
        path = self._route_meant_by(scope["path"].removeprefix(root))
        if path in self._routes:
            scope = {**scope, "path": root + path}
        given = headers.get("x-request-id", "")
        request_id = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        request = RequestContext(request_id, self._fetcher, self._queues)
        CURRENT.set(request)
        if scope["type"] == "websocket":
            with request.held:
                return await self._serve_socket(request, headers, scope, Socket(request, receive, send))
        exchange = _Exchange(request, receive, send, tells_id=not (self._is_proxied and request_id == given))
        route, is_counted = path if path in self._routes else "other", path.startswith("/v1/")
        parent = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        with request.held, traced(RequestTrace(request_id if is_counted else "", parent), route) as span:
            try:
                self._admit(request, headers, needs_key=path not in OPEN_PATHS)
                exchange.check_size(int(headers.get("content-length", 0)))
                await exchange.run(self._app, scope)
            except Exception as error:
                if not exchange.status:
                    return await error_response(error)(scope, receive, exchange.send)
                if not exchange.is_stalled:
                    describe(error)
                raise
            finally:
                if is_counted:
                    self._record(request, route, exchange.status if exchange.is_whole else CLIENT_LEFT, span)

    def _route_meant_by(self, path: str) -> str:
        """Forgives the spare slashes of a base URL that ends in one. A model's name in a path keeps its own."""
        tidy = "/" + "/".join(filter(None, path.split("/")))
        return tidy if tidy in self._routes and path not in self._routes else path

    def _record(self, request: RequestContext, route: str, status: int, span: Span) -> None:
        """Counts, traces and logs a request. A stream that fails has had its 200, but counts as its error."""
        status, code = (request.failure.status, request.failure.code or "") if request.failure else (status, "")
        seconds = time.monotonic() - request.began
        self._metrics.count(request, route, status, seconds)
        details: dict[str, str | int] = {"model": request.model_name, "status": status, "code": code}
        span.set_attributes(details | {"retries": request.retries})
        if status >= 500:
            span.set_status(StatusCode.ERROR, code)
        level = logging.WARNING if status >= 500 else logging.INFO
        logger.log(level, route, extra={"details": details | {"seconds": round(seconds, 4)}})

    def _admit(self, request: RequestContext, headers: Headers, needs_key: bool) -> None:
        salt = self._access.admit(headers, needs_key)
        request.salt, request.is_stranger = salt or "", salt is None

    async def _serve_socket(self, request: RequestContext, headers: Headers, scope: Scope, socket: Socket) -> None:
        try:
            self._admit(request, headers, needs_key=True)
            await self._app(scope, socket.receive, socket.send)
        except ApiError as error:
            await socket.refuse(scope, error)


class _Exchange:
    """One request's messages. A client that stops sending or reading gets as long as a stage that gives no output."""

    def __init__(self, request: RequestContext, receive: Receive, send: Send, tells_id: bool) -> None:
        self.status, self.is_whole, self.is_stalled = 0, False, False
        self._request, self._receive, self._send, self._tells_id = request, receive, send, tells_id
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        self._size = 0

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        """Runs `app`, and cancels it if the client leaves, even while it is sending nothing."""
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
            if self._tells_id:
                MutableHeaders(scope=message)["x-request-id"] = self._request.id
        elif not message.get("more_body") or message["body"].endswith(LAST_EVENT):  # at which OpenAI's client hangs up
            self.is_whole = True
        try:
            async with asyncio.timeout(self._request.limits.silence_seconds):
                await self._send(message)
        except TimeoutError:
            self.is_stalled = True
            raise

    def check_size(self, size: int) -> None:
        if size > (most := self._request.limits.body_bytes):
            raise TooLarge(f"The body is larger than the limit of {most:,} bytes.", code="body_too_large")

    async def _watch(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            await self._messages.put(message)

    async def _read(self) -> Message:
        try:
            message = await asyncio.wait_for(self._messages.get(), self._request.limits.silence_seconds)
        except TimeoutError:
            raise TimedOut("The rest of the request's body did not come.") from None
        size = len(message.get("body", b""))
        self._size += size
        self.check_size(self._size)
        self._request.hold_bytes(size)
        return message
