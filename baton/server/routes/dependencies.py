"""What a route can ask FastAPI for, by the annotation of a parameter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request

from baton.errors import ApiError
from baton.server.pipelines.catalog import Catalog
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.aliases import under_alias
from baton.server.routes.bodies import read_fields
from baton.server.routes.dialect import adopt_dialect
from baton.server.schemas import Fields

UNTOLD = {404: "There is no such model.", 503: "A stage has no working replica. With a key, this says which."}


async def _catalog(http: Request) -> Catalog:
    return http.app.state.catalog


async def _context() -> RequestContext:
    return CURRENT.get()


async def _linker(http: Request) -> Callable[[str], str]:
    """Makes a link of a path: under `public_url`, or else under the address by which the client came."""
    scheme = "https" if http.headers.get("x-forwarded-proto", "").startswith("https") else http.url.scheme
    base = http.app.state.gateway.config.public_url or str(http.base_url.replace(scheme=scheme))
    return lambda path: base.rstrip("/") + path


Linker = Annotated[Callable[[str], str], Depends(_linker)]
Served = Annotated[Catalog, Depends(_catalog)]
ThisRequest = Annotated[RequestContext, Depends(_context)]


async def _fields(http: Request, catalog: Served, request: ThisRequest) -> Fields:
    """The body's fields, over the defaults of the alias that it names."""
    fields = under_alias(catalog, await read_fields(http, request.media))
    for model in catalog.models:
        if fields.get("model") in model.all_names:
            request.model_name = model.name
            adopt_dialect(request, model, fields)
            break
    return fields


BodyFields = Annotated[Fields, Depends(_fields)]


@contextmanager
def naming_no_model(request: RequestContext) -> Iterator[None]:
    """Keeps a stranger's errors from telling what is served, on the routes that are open without a key."""
    try:
        yield
    except ApiError as error:
        if not request.is_stranger:
            raise
        raise type(error)(UNTOLD.get(error.status, "No such model can do that."), error.param, error.code) from None
