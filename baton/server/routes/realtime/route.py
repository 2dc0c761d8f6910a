"""The socket of a session: it reads the client's events in order, and ends the session's work when it closes."""

import asyncio
import json
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from baton.errors import ApiError
from baton.server.errors import body_of
from baton.server.pipelines.catalog import CHAT, SPEAK, TRANSCRIBE, Catalog
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.aliases import under_alias
from baton.server.routes.bodies import parse_message
from baton.server.routes.items import new_id
from baton.server.routes.realtime.conversation import Emit
from baton.server.routes.realtime.listener import Connection
from baton.server.routes.realtime.session import Session
from baton.server.routes.realtime.settings import Settings

router = APIRouter(prefix="/v1")

PROTOCOL = "realtime"


@router.websocket("/realtime")
async def converse(socket: WebSocket, model: str | None = None, intent: str | None = None) -> None:
    context, catalog = CURRENT.get(), socket.app.state.catalog
    tasks: set[asyncio.Task[Any]] = set()
    ended = asyncio.Future[None]()

    async def emit(kind: str, **fields: Any) -> None:
        await socket.send_text(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(note_end)
        return task

    def note_end(task: asyncio.Task[Any]) -> None:
        tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not ended.done():
            ended.set_exception(error)

    session = Session(
        Connection(context, catalog, emit, socket.scope["new_request"], start), _first_settings(catalog, model, intent)
    )
    await socket.accept(PROTOCOL if PROTOCOL in socket.scope.get("subprotocols", ()) else None)
    await session.announce("created")
    try:
        start(_read_events(socket, session, context, emit))
        with suppress(WebSocketDisconnect):
            await ended
    finally:
        while tasks:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _first_settings(catalog: Catalog, model: str | None, intent: str | None) -> Settings:
    """The settings that follow from the address, and from the defaults of an alias that it names."""
    listens = intent == "transcription" or (
        model and not catalog.first_able(model, CHAT) and catalog.first_able(model, TRANSCRIBE)
    )
    if listens:
        return Settings(type="transcription", transcription_model=model)
    defaults = dict(under_alias(catalog, {"model": model or catalog.choose(None, CHAT).name}))
    defaults.pop("modalities", None)
    if isinstance(sound := defaults.get("audio"), dict) and not sound.keys() & {"input", "output"}:  # as in a chat
        defaults["audio"] = {"output": {name: value for name, value in sound.items() if name != "format"}}
    speaks = catalog.first_able(None, SPEAK)
    return Settings(output_modalities=["audio" if speaks else "text"]).changed(defaults, "model")


async def _read_events(socket: WebSocket, session: Session, context: RequestContext, emit: Emit) -> None:
    """Handles events until the client leaves. A wrong one gets an error, and the session goes on."""
    while (message := await socket.receive())["type"] == "websocket.receive":
        data, fields = message.get("bytes") or (message.get("text") or "").encode(), {}
        try:
            fields = await parse_message(data, context.media)
            await session.handle(fields, len(data))
        except ApiError as error:
            event_id = fields.get("event_id")
            await emit("error", error=body_of(error) | {"event_id": event_id if isinstance(event_id, str) else None})
    raise WebSocketDisconnect
