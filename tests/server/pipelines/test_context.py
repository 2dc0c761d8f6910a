import asyncio

import numpy as np
import pytest

from baton.config import Config
from baton.errors import Overloaded
from baton.server.media.fetch import Fetcher
from baton.server.pipelines import text
from baton.server.pipelines.context import Commons, RequestContext
from baton.server.pipelines.speech import SpeechPipeline
from baton.server.schemas import ChatBody, SpeechBody
from baton.stages.acoustic.client import Sound
from tests.support.gateways import HELLO, scripted_app


def test_one_request_runs_the_pipelines_of_two_models_and_holds_a_place_in_each_queue_until_it_ends():
    async def script(method, *_, **__):
        yield "Hello" if method == "chat" else Sound(bytes(3840), "stop", codes=np.zeros((1, 37)))

    catalog, commons = scripted_app(script, queue={"requests": 1}).state.catalog, Commons(Fetcher(Config()))
    writer, speaker = catalog.named("minicpm"), catalog.named("voxtral")

    async def say(request, words):
        speech = await SpeechPipeline.planned(request, speaker, SpeechBody(input=words, voice="alloy"), {})
        return [pcm async for pcm in speech.run()]

    async def converse():
        first, second = (RequestContext(name, commons) for name in ("first", "second"))
        with first.held:
            [reply] = [one async for one in (await text.chat(first, writer, ChatBody(**HELLO), HELLO)).replies]
            assert await say(first, reply) == [bytes(3840)]
            with pytest.raises(Overloaded, match="ar stage of minicpm"):
                await text.chat(second, writer, ChatBody(**HELLO), HELLO)
            with pytest.raises(Overloaded, match="acoustic stage of voxtral"):
                await say(second, "Hello")
        return first.model_name

    assert asyncio.run(converse()) == "minicpm"
    assert not any(queue.total for queue in commons.queues.values())
