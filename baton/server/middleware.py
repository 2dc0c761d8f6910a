"""What holds for every route: an id, who is let in and whose turns it takes, and a record of how it ended."""

import logging
import re
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from typing import cast

from opentelemetry.trace import INVALID_SPAN, Span, StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.config import KeyConfig
from baton.errors import ApiError
from baton.fairness import Share
from baton.server.access import salt_of
from baton.server.errors import code_of, describe
from baton.server.exchange import Exchange
from baton.server.media.links import FOLDER as LINKS
from baton.server.metrics import Metrics
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.pages import PLAYGROUND
from baton.server.sockets import Socket
from baton.server.state import GatewayState
from baton.telemetry.traces import RequestTrace, set_share, traced

logger = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
CLIENT_LEFT = 499  # as nginx calls it
OPEN_PATHS = {*PLAYGROUND, "/health", "/health/live", "/v1/audio/voices"}  # Open WebUI asks for voices without a key
TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")  # in which OpenAI's clients tell theirs
OWN_WORDS = (401, 408, 413, 429, 503, 504)  # the statuses whose messages quote nothing of the request


class RequestMiddleware:
    def __init__(
        self, app: ASGIApp, state: GatewayState, metrics: Metrics, routes: Collection[str], is_proxied: bool
    ) -> None:
        """If `is_proxied`, Serve's proxy gives each request an id, and puts it in the response itself."""
        self._app, self._state, self._metrics, self._routes, self._is_proxied = app, state, metrics, routes, is_proxied

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, root = Headers(scope=scope), scope.get("root_path", "")
        path = self._route_meant_by(scope["path"].removeprefix(root))
        if path in self._routes:
            scope = {**scope, "path": root + path}
        given = headers.get("x-request-id", "")
        request = RequestContext(given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, self._state.commons)
        CURRENT.set(request)
        with request.held:
            if scope["type"] == "websocket":
                return await self._serve_socket(request, scope, Socket(request, receive, send), path)
            exchange = Exchange(request, receive, send)
            if not (self._is_proxied and request.id == given):
                exchange.headers["x-request-id"] = request.id
            await self._serve_http(request, scope, exchange, path)

    async def _serve_http(self, request: RequestContext, scope: Scope, exchange: Exchange, path: str) -> None:
        headers, route, is_counted = (
            Headers(scope=scope),
            path if path in self._routes else "other",
            path.startswith("/v1/") or path in self._metrics.work_routes,
        )
        needs_key = path not in OPEN_PATHS and not path.startswith(LINKS)
        with traced(RequestTrace(request.id if is_counted else "", _parent(scope)), route) as span:
            self._state.exchanges.add(exchange)
            try:
                if (key := self._admit(request, scope, needs_key)) and is_counted:
                    self._limit_rate(request, key, exchange, is_work=scope["method"] == "POST")
                exchange.check_size(int(headers.get("content-length", 0)))
                await exchange.run(self._app, scope)
            except Exception as error:
                await exchange.fail(error, scope)
            finally:
                self._state.exchanges.remove(exchange)
                request.is_answered = exchange.is_whole and not request.failure
                if is_counted:
                    self._record(request, route, exchange.status if exchange.is_whole else CLIENT_LEFT, span)

    async def _serve_socket(self, request: RequestContext, scope: Scope, socket: Socket, path: str) -> None:
        """Serves a connection, which counts as one request under way. It is recorded only if it fails."""
        route, numbers = path if path in self._routes else "other", count(1)

        def new_request() -> AbstractContextManager[RequestContext]:
            return self._within_socket(f"{request.id}-{next(numbers)}", scope, route)

        try:
            if key := self._admit(request, scope, needs_key=True):
                request.held.enter_context(self._state.rates[key.name].counting(key))
            await self._app({**scope, "new_request": new_request}, socket.receive, socket.send)
        except Exception as error:
            describe(error)
            self._record(request, route, CLIENT_LEFT, INVALID_SPAN)
            await socket.refuse(scope, cast(ApiError, request.failure))

    @contextmanager
    def _within_socket(self, request_id: str, scope: Scope, route: str) -> Iterator[RequestContext]:
        """One piece of work that a socket has asked for, in a task of its own. Any failure leaves as an `ApiError`."""
        request = RequestContext(request_id, self._state.commons)
        CURRENT.set(request)
        with request.held, traced(RequestTrace(request.id, _parent(scope)), route) as span:
            try:
                if key := self._admit(request, scope, needs_key=True):  # it may have been withdrawn since
                    self._state.rates[key.name].count_start(key)
                yield request
                request.is_answered = True
            except Exception as error:
                describe(error)
                raise cast(ApiError, request.failure) from None
            finally:
                self._record(request, route, 200 if request.is_answered else CLIENT_LEFT, span)

    def _route_meant_by(self, path: str) -> str:
        """Forgives the spare slashes of a base URL that ends in one. A model's name in a path keeps its own."""
        tidy = "/" + "/".join(filter(None, path.split("/")))
        return tidy if tidy in self._routes and path not in self._routes else path

    def _admit(self, request: RequestContext, scope: Scope, needs_key: bool) -> KeyConfig | None:
        """Raises, or tells the request whose it is: its key's, or without one its address's."""
        headers, access = Headers(scope=scope), self._state.access
        if key := access.admit(headers, needs_key):
            request.client, request.key_name, request.salt = Share(key.name, key.weight), key.name, salt_of(key)
            request.is_rationed = key.requests_per_minute is not None
        else:
            request.client, request.is_stranger = Share((scope.get("client") or [""])[0]), access.has_keys
        set_share(request.client)
        for name in TIMEOUT_HEADERS:
            with suppress(KeyError, ValueError):
                if 0 < (seconds := float(headers[name])) < request.wait_seconds:
                    request.wait_seconds = seconds
        return key

    def _limit_rate(self, request: RequestContext, key: KeyConfig, exchange: Exchange, is_work: bool) -> None:
        rate = self._state.rates[key.name]
        try:
            if is_work:
                request.held.enter_context(rate.counting(key))
        finally:
            exchange.headers |= rate.headers(key)

    def _record(self, request: RequestContext, route: str, status: int, span: Span) -> None:
        """Counts, traces and logs a request. A stream that fails has had its 200, but counts as its error."""
        failure, seconds = request.failure, time.monotonic() - request.began
        status, code = (failure.status, code_of(failure)) if failure else (status, "")
        self._metrics.count(request, route, status, seconds)
        details: dict[str, str | int] = {
            "model": request.model_name,
            "key": request.key_name,
            "status": status,
            "code": code,
        }
        span.set_attributes(details | {"retries": request.retries})
        if status >= 500:
            span.set_status(StatusCode.ERROR, code)
        logged = {**details, **(_cause(failure) if failure else {}), "seconds": round(seconds, 4)}
        logger.log(logging.WARNING if failure else logging.INFO, route, extra={"details": logged})


def _parent(scope: Scope) -> dict[str, str]:
    """The headers that name the client's span."""
    headers = Headers(scope=scope)
    return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}


def _cause(failure: ApiError) -> dict[str, str]:
    """What a log may hold of an error: the field at fault, and the message only if it cannot quote the request."""
    param = failure.param if REQUEST_ID.fullmatch(failure.param or "") else None
    is_safe = failure.status in OWN_WORDS or failure.code == "transfer_refused"
    return {"param": param or "", "reason": failure.message if is_safe else ""}
