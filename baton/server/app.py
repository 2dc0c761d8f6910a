"""The gateway."""

import time
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from baton.server import chat, images, speech, status
from baton.server.catalog import Catalog
from baton.server.errors import error_response
from baton.server.middleware import Frame
from baton.stages.deploy import DeployedModel


def build_app(models: Sequence[DeployedModel], api_key: str | None = None) -> FastAPI:
    app = FastAPI(title="Baton", version=version("baton"), redoc_url=None)
    app.state.catalog = Catalog(models, created=int(time.time()))
    for routes in (chat, images, speech, status):
        app.include_router(routes.router)
    app.add_exception_handler(HTTPException, lambda request, error: error_response(error))
    app.add_middleware(Frame, api_key=api_key)
    return app
