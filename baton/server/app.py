"""The gateway."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from baton.config import Config
from baton.server import chat, completions, images, playground, speech, status
from baton.server.catalog import Catalog
from baton.server.errors import error_response
from baton.server.fetch import Fetcher
from baton.server.middleware import Frame


def build_app(catalog: Catalog, config: Config) -> FastAPI:
    app = FastAPI(title="Baton", version=version("baton"), redoc_url=None)
    app.state.catalog = catalog
    app.state.fetcher = Fetcher(config)
    for routes in (chat, completions, images, speech, status, playground):
        app.include_router(routes.router)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    app.add_middleware(Frame, config=config)
    if config.cors_origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=config.cors_origins, **everything)  # type: ignore[arg-type]
    return app
