"""Refuses a text that is far too long for its model, before anything tokenises all of it."""

from collections.abc import Sequence

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest
from baton.server.pipelines.catalog import engine_facts
from baton.server.pipelines.context import RequestContext
from baton.stages.ar.client import ArClient

CHARACTERS_FOR_A_TOKEN = 6  # few texts have more, so one that fits is seldom counted twice
QUICK_CHARACTERS = 50_000  # that are tokenised in less time than it takes to ask


async def check_length(request: RequestContext, model: DeployedModel, texts: Sequence[str], param: str) -> None:
    """Raises if the texts of one prompt are sure not to fit. The exact check comes later, on the whole prompt."""
    limit = engine_facts(model).context_limit
    if not limit or sum(map(len, texts)) <= max(QUICK_CHARACTERS, CHARACTERS_FOR_A_TOKEN * limit):
        return
    if await request.answer_of(lambda: model.client(ArClient).exceeds_context(texts)):
        message = f"{param}: the text has more tokens than this model's context limit of {limit:,}; send less"
        raise BadRequest(message, param, "context_length_exceeded")
