"""Builds the gateway: a FastAPI application with all the routes, behind Baton's middleware."""

from importlib.metadata import version
from typing import TypeGuard

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Route, WebSocketRoute

from baton.config import Config
from baton.errors import NotFound
from baton.server.errors import error_response
from baton.server.media.links import LinkStore
from baton.server.metrics import Metrics
from baton.server.middleware import RequestMiddleware
from baton.server.pipelines.catalog import Catalog
from baton.server.routes import chat, images, pages, speech, status, tokens, transcription
from baton.server.routes.realtime import route as realtime
from baton.server.routes.responses import route as responses
from baton.server.state import GatewayState

ROUTERS = [
    module.router for module in (chat, responses, images, speech, transcription, realtime, tokens, status, pages)
]


def build_app(
    catalog: Catalog,
    config: Config,
    metrics: Metrics | None = None,
    links: LinkStore | None = None,
    is_proxied: bool = False,
) -> FastAPI:
    # A proxy may serve Baton under a prefix that it does not tell, so no address may begin at the root.
    app = FastAPI(
        title="Baton",
        version=version("baton"),
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],
        redirect_slashes=False,
    )
    app.state.catalog, app.state.gateway = catalog, GatewayState(config, links or LinkStore())
    app.state.metrics = metrics = metrics or Metrics()
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    app.add_exception_handler(404, _no_such_route)
    routes = {route.path for router in ROUTERS for route in router.routes if isinstance(route, Route | WebSocketRoute)}
    metrics.work_routes = [route.path for router in ROUTERS for route in router.routes if _is_work(route)]
    app.add_middleware(
        RequestMiddleware, state=app.state.gateway, metrics=metrics, routes=routes, is_proxied=is_proxied
    )
    if config.cors_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=config.cors_origins, **everything)  # type: ignore[arg-type]
    return app


def _is_work(route: BaseRoute) -> TypeGuard[Route | WebSocketRoute]:
    return isinstance(route, WebSocketRoute) or (isinstance(route, Route) and "POST" in (route.methods or ()))


def _no_such_route(request: Request, _: Exception) -> Response:
    return error_response(NotFound(f"There is no route {request.method} {request.scope['path'][:200]}"))
