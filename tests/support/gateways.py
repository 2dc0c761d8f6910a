"""A real gateway whose stages are scripts."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import httpx

from baton.cluster.deployed import DeployedModel
from baton.config import Config, ModelConfig
from baton.errors import ApiError
from baton.models.checkpoint import Checkpoint
from baton.models.registry import open_family
from baton.server.app import build_app
from baton.server.pipelines.catalog import Catalog
from baton.stages.ar.client import Text
from tests.support.chat import user
from tests.support.servers import BAGEL, MINICPM, VOXTRAL

CHAT, DRAW, SPEAK = "/v1/chat/completions", "/v1/images/generations", "/v1/audio/speech"
HELLO = {"messages": [user("Hello")]}
FAMILIES = {
    name: open_family(Checkpoint(source))
    for name, source in {"bagel": BAGEL, "minicpm": MINICPM, "voxtral": VOXTRAL}.items()
}


async def answer(*_, **__):
    yield "{}"


async def never_worked(_):
    return math.inf


async def is_not_working():
    return False


def scripted_app(script=answer, queue=None, idle_seconds=never_worked, families=FAMILIES, **settings):
    async def stream(call, key=""):
        async with aclosing(script(call.method, *call.arguments, key=key)) as items:
            async for item in items:
                yield Text(item) if isinstance(item, str) else item

    async def all_waits():
        return 1

    def deployment(stage):
        return SimpleNamespace(
            stage=stage, stream=stream, idle_seconds=idle_seconds, is_working=is_not_working, waiting_part=all_waits
        )

    models = []
    for name, family in families.items():
        model = DeployedModel.starting(ModelConfig(source=name, queue=queue or {}), family)
        clients = {stage: kind.client(deployment(stage)) for stage, kind in model.kinds.items()}
        models.append(replace(model, clients=clients))
    return build_app(Catalog(models), Config(**settings))


def gateway(*arguments, **options):
    transport = httpx.ASGITransport(scripted_app(*arguments, **options))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")


def post(client, route, body=None, **options):
    return asyncio.run(client.post(route, json=body, **options))


def get(client, route, **options):
    return asyncio.run(client.get(route, **options))


def first_order(route, body, families=FAMILIES, key="key"):
    """What the gateway asks of the first stage that it calls."""
    orders = []

    async def script(_method, order, *_, **__):
        orders.append(order)
        raise ApiError("That is all.")
        yield

    client = gateway(script, families=families, api_key=key)
    response = post(client, route, body, headers={"authorization": f"Bearer {key}"})
    assert orders, response.text
    return orders[0]
