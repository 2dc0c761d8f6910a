"""A chat answer that is images. They go in `images`, the thought in `reasoning`, and `content` stays a string."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from baton.server.pipelines.drawing import DrawingPipeline, EncodedImage
from baton.server.routes.streams import DONE, EventStream, event
from baton.server.schemas import ChatBody


async def answer_with_images(commission: DrawingPipeline, body: ChatBody) -> Response:
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": commission.model.name,
        "seed": commission.seeds[0],
        "size": str(commission.size),
    }
    if body.stream:
        return EventStream(_chunks(commission, head, bool(body.stream_options.include_usage)))
    images = [_image(commission, image) for image in await commission.finish()]
    message = {"role": "assistant", "content": "", "reasoning": commission.thought or None, "images": images}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice]} | _totals(commission))


async def _chunks(commission: DrawingPipeline, head: dict[str, Any], with_usage: bool) -> AsyncGenerator[str, None]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    async with aclosing(commission.run(shows_thought=True)) as outputs:
        async for output in outputs:
            yield chunk({"reasoning": output} if isinstance(output, str) else {"images": [_image(commission, output)]})
    yield chunk({}, "stop")
    if with_usage:
        yield event(head | {"choices": []} | _totals(commission))
    yield DONE


def _image(commission: DrawingPipeline, image: EncodedImage) -> dict[str, Any]:
    url = f"data:image/{commission.body.output_format};base64,{image.base64}"
    return {"type": "image_url", "index": image.index, "image_url": {"url": url}}


def _totals(commission: DrawingPipeline) -> dict[str, Any]:
    read, written = commission.input_tokens, commission.output_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": usage, "timings": commission.timings.fields}
