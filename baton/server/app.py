"""Builds the gateway: a FastAPI application with all the routes, behind Baton's middleware."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from baton.config import Config
from baton.server.errors import error_response
from baton.server.metrics import Metrics
from baton.server.middleware import RequestMiddleware
from baton.server.pipelines.catalog import Catalog
from baton.server.routes import chat, images, pages, speech, status

ROUTERS = [module.router for module in (chat, images, speech, status, pages)]


def build_app(catalog: Catalog, config: Config, metrics: Metrics | None = None, is_proxied: bool = False) -> FastAPI:
    app = FastAPI(title="Baton", version=version("baton"), docs_url=None, redoc_url=None)
    app.state.catalog = catalog
    app.state.metrics = metrics = metrics or Metrics()
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    routes = {route.path for router in ROUTERS for route in router.routes if isinstance(route, Route)}
    app.add_middleware(RequestMiddleware, config=config, metrics=metrics, routes=routes, is_proxied=is_proxied)
    if config.cors_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=config.cors_origins, **everything)  # type: ignore[arg-type]
    return app
