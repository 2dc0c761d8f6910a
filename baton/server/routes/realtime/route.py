"""Opens a session, and reads its client's events in order."""

from fastapi import APIRouter, WebSocket

from baton.errors import ApiError
from baton.server.errors import body_of
from baton.server.pipelines.catalog import CHAT, SPEAK, TRANSCRIBE, Catalog
from baton.server.routes.aliases import under_alias
from baton.server.routes.bodies import parse_message
from baton.server.routes.realtime.connection import Connection
from baton.server.routes.realtime.session import Session
from baton.server.routes.realtime.settings import Settings

router = APIRouter(prefix="/v1")

PROTOCOL = "realtime"


@router.websocket("/realtime")
async def converse(socket: WebSocket, model: str | None = None, intent: str | None = None) -> None:
    connection = Connection(socket)
    session = Session(connection, _first_settings(connection.catalog, model, intent))
    await socket.accept(PROTOCOL if PROTOCOL in socket.scope.get("subprotocols", ()) else None)
    await connection.run(_read_events(socket, session, connection))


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


async def _read_events(socket: WebSocket, session: Session, connection: Connection) -> None:
    """Handles events until the client leaves. A wrong one gets an error, and the session goes on."""
    await session.announce("created")
    while (message := await socket.receive())["type"] == "websocket.receive":
        data, fields = message.get("bytes") or (message.get("text") or "").encode(), {}
        try:
            fields = await parse_message(data, connection.context.media)
            await session.handle(fields, len(data))
        except ApiError as error:
            event_id = fields.get("event_id") if isinstance(fields.get("event_id"), str) else None
            await connection.emit("error", error=body_of(error) | {"event_id": event_id})
