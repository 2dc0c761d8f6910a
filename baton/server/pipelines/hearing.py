"""Gives a model that cannot hear the words of a chat's recordings."""

from baton.errors import renaming_fields
from baton.server.media.intake import check_count
from baton.server.pipelines.catalog import CHAT, READ_MEDIA, TRANSCRIBE, Catalog, engine_facts
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.conversation import SOUND_PARTS, media_of, sound_address
from baton.server.pipelines.transcription import TranscriptionPipeline
from baton.server.schemas import ChatBody, ContentPart, ListeningBody
from baton.tasks import gather


async def transcribe_recordings(request: RequestContext, catalog: Catalog, body: ChatBody, draws: bool) -> None:
    """Puts each recording's transcript in its place in `body`, unless the model hears, or none here can transcribe."""
    media = media_of(body.messages)
    sounds = [part for part in media if part.type in SOUND_PARTS]
    if not sounds:
        return
    reader = None if draws else catalog.first_able(body.model, CHAT if len(sounds) == len(media) else READ_MEDIA)
    if reader and engine_facts(catalog.choose(reader.name, CHAT)).reads_sound:
        return
    if not (body.transcription_model or catalog.first_able(None, TRANSCRIBE)):
        return
    with renaming_fields({"model": "transcription_model"}):
        listener = catalog.choose(body.transcription_model, TRANSCRIBE)
    check_count(request.limits, len(media), "messages")
    request.model_name = request.model_name or (reader.name if reader else "")

    async def words_of(part: ContentPart) -> ContentPart:
        transcript = TranscriptionPipeline(request, listener, ListeningBody())
        await transcript.read(sound_address(part), "messages")
        return ContentPart(type="text", text=await transcript.finish())

    written = iter(await gather(map(words_of, sounds)))
    request.firsts.clear()  # the client has had none of those tokens
    for message in body.messages:
        if isinstance(message.content, list):
            message.content = [next(written) if part.type in SOUND_PARTS else part for part in message.content]
