"""The gateway."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from baton.config import Config
from baton.server import metrics, reference
from baton.server.errors import error_response
from baton.server.media.fetch import Fetcher
from baton.server.middleware import Frame
from baton.server.pipelines.catalog import Catalog
from baton.server.routes import chat, completions, images, pages, speech, status

ROUTERS = [module.router for module in (chat, completions, images, speech, status, metrics, pages, reference)]


def build_app(
    catalog: Catalog, config: Config, counts: metrics.Metrics | None = None, is_proxied: bool = False
) -> FastAPI:
    app = FastAPI(title="Baton", version=version("baton"), docs_url=None, redoc_url=None)
    app.state.catalog = catalog
    app.state.fetcher = Fetcher(config)
    app.state.metrics = counts = counts or metrics.Metrics()
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    routes = {route.path for router in ROUTERS for route in router.routes if isinstance(route, Route)}
    app.add_middleware(Frame, config=config, metrics=counts, routes=routes, is_proxied=is_proxied)
    if config.cors_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=config.cors_origins, **everything)  # type: ignore[arg-type]
    return app
