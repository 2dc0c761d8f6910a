"""Turns the media that the gateway has attached to a chat into parts that vLLM reads."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from baton.stages.ar.client import Attachment


@asynccontextmanager
async def unpacked(messages: Sequence[Mapping[str, Any]], folder: Path) -> AsyncIterator[list[Mapping[str, Any]]]:
    """The messages as vLLM takes them. A video lies in `folder` meanwhile: as a data: URL, it would stall streams."""
    files: list[Path] = []

    async def unpack(part: Any) -> Any:
        if not isinstance(part, Attachment):
            return part
        if not part.is_video:
            return {"type": "image_pil", "image_pil": await asyncio.to_thread(Image.fromarray, part.data)}
        files.append(path := folder / f"{uuid.uuid4().hex}.video")
        with await asyncio.to_thread(path.open, "wb") as file:  # which is then written even if its name has gone
            await asyncio.to_thread(file.write, part.data.data)
        return {"type": "video_url", "video_url": {"url": path.as_uri()}}

    async def with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(message.get("content"), list):
            return message
        return {**message, "content": [await unpack(part) for part in message["content"]]}

    try:
        yield [await with_parts(message) for message in messages]
    finally:
        for path in files:
            asyncio.get_running_loop().run_in_executor(None, path.unlink, True)
