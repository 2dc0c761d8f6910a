"""What a route can ask FastAPI for, by the annotation of a parameter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request

from baton.errors import ApiError
from baton.server.pipelines.catalog import Catalog
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.aliases import with_defaults
from baton.server.routes.bodies import flatten, read_fields
from baton.server.routes.dialect import adopt_dialect
from baton.server.schemas import Fields

UNTOLD = {404: "There is no such model.", 503: "A stage has no working replica. With a key, this says which."}


async def _catalog(http: Request) -> Catalog:
    return http.app.state.catalog


async def _context() -> RequestContext:
    return CURRENT.get()


Served = Annotated[Catalog, Depends(_catalog)]
ThisRequest = Annotated[RequestContext, Depends(_context)]


async def _fields(http: Request, catalog: Served, request: ThisRequest) -> Fields:
    """The body's fields, over the defaults of the alias that it names."""
    fields = await read_fields(http, request.media)
    for model in catalog.models:
        if fields.get("model") in model.all_names:
            request.model_name = model.name
            if defaults := model.config.aliases.get(fields["model"]):
                fields = dict(with_defaults(fields, flatten(defaults), model.family))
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
