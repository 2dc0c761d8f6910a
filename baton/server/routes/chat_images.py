"""A chat answer that is images. They go in `images`, the thought in `reasoning`, and `content` stays a string.

In vLLM-Omni's dialect the images are the `content`, and the thought is a second choice.
"""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from baton.server.pipelines.drawing import DrawingPipeline, EncodedImage
from baton.server.pipelines.text_stream import DONE
from baton.server.routes.streams import EventStream, event
from baton.server.schemas import ChatBody


async def answer_with_images(drawing: DrawingPipeline, body: ChatBody, is_omni: bool) -> Response:
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": drawing.model.name,
        "seed": drawing.seeds[0],
        "size": str(drawing.size),
    }
    if body.stream:
        return EventStream(_chunks(drawing, head, bool(body.stream_options.include_usage), is_omni))
    images = [_image(drawing, image) for image in await drawing.finish()]
    if is_omni:
        messages: list[dict[str, Any]] = [{"content": content} for content in (images, drawing.thought) if content]
    else:
        messages = [{"content": "", "reasoning": drawing.thought or None, "images": images}]
    choices = [
        {"index": index, "message": {"role": "assistant", **message}, "finish_reason": "stop", "logprobs": None}
        for index, message in enumerate(messages)
    ]
    return JSONResponse(head | {"object": "chat.completion", "choices": choices} | _totals(drawing, is_omni))


async def _chunks(
    drawing: DrawingPipeline, head: dict[str, Any], with_usage: bool, is_omni: bool
) -> AsyncGenerator[str, None]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    key = "content" if is_omni else "images"
    yield chunk({"role": "assistant", "content": ""})
    async with aclosing(drawing.run(shows_thought=True)) as outputs:
        async for output in outputs:
            yield chunk({"reasoning": output} if isinstance(output, str) else {key: [_image(drawing, output)]})
    yield chunk({}, "stop")
    if with_usage:
        yield event(head | {"choices": []} | _totals(drawing, is_omni))
    yield DONE


def _image(drawing: DrawingPipeline, image: EncodedImage) -> dict[str, Any]:
    url = f"data:image/{drawing.body.output_format};base64,{image.base64}"
    return {"type": "image_url", "index": image.index, "image_url": {"url": url}}


def _totals(drawing: DrawingPipeline, is_omni: bool) -> dict[str, Any]:
    read, written = drawing.input_tokens, drawing.output_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": usage, "metrics" if is_omni else "timings": drawing.timings()}
