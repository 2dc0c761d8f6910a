"""Fits a chat's videos to the engine from their headers: into how many slices a frame is cut, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from vllm.multimodal.parse import ImageSize

from baton.errors import BadRequest
from baton.models.ar.video import Video
from baton.models.minicpm.frames import sample_times
from baton.models.size import Size
from baton.vllm_private import count_visual_tokens

FILE_URL = "file://"  # as the stage passes on a video of any format
UNSCALED_PIXELS = 64_000_000  # over all frames; up to here, the processor gets the very pixels that the authors' does
ANSWER_ROOM = 256  # tokens, if the request has no limit of its own


@dataclass(frozen=True)
class Clip:
    """What a video's header tells: how many frames the model will be shown, and their size."""

    frames: int
    size: Size


def fit_videos(request: Any, renderer: Any, most_tokens: int) -> None:
    """Lowers `max_slice_nums` until the videos fit, unless the request has set it, and has large frames scaled down."""
    parts = [part for message in request.messages for part in _parts(message)]
    urls = [part["video_url"]["url"] for part in parts if part.get("type") == "video_url"]
    clips = [_read_header(url) for url in urls if url.startswith(FILE_URL)]
    if not clips:
        return

    info = renderer.get_mm_processor().info
    given = request.mm_processor_kwargs or {}
    asked = given | given.get("videos_kwargs", {})
    served = renderer.model_config.get_multimodal_config().mm_processor_kwargs or {}
    options = served | served.get("videos_kwargs", {}) | asked
    most_slices = options.get("max_slice_nums") or info.get_video_max_slice_num()

    text_tokens = sum(len(part.get("text") or "") for part in parts) // 3  # a guess, at three characters a token
    room = renderer.model_config.max_model_len - text_tokens
    room -= request.max_completion_tokens or request.max_tokens or ANSWER_ROOM

    candidates = [most_slices] if "max_slice_nums" in asked else range(most_slices, 0, -1)
    for slices in candidates:
        counts = [_count_tokens(info, clip, slices, options.get("downsample_mode")) for clip in clips]
        largest = max(encoded for encoded, _ in counts)
        total = sum(in_prompt for _, in_prompt in counts)
        if largest <= most_tokens and total <= room:
            break
    else:
        _check_room(counts, most_tokens, renderer.model_config.max_model_len)
    if slices != most_slices:
        for_videos = given.get("videos_kwargs", {}) | {"max_slice_nums": slices}
        request.mm_processor_kwargs = given | {"videos_kwargs": for_videos}

    needed_pixels = slices * info.get_image_processor().scale_resolution ** 2
    allowed_pixels = UNSCALED_PIXELS // sum(clip.frames for clip in clips)
    request.media_io_kwargs = {"video": {"frame_pixels": max(needed_pixels, allowed_pixels)}}


def _parts(message: Any) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _read_header(url: str) -> Clip:
    video = Video(Path(unquote(url.removeprefix(FILE_URL))).read_bytes())
    return Clip(len(sample_times(video.seconds)), video.size)


def _count_tokens(info: Any, clip: Clip, slices: int, downsample_mode: str | None) -> tuple[int, int]:
    """Returns how many tokens the encoder makes of a clip, and how many it takes in the prompt, with markers."""
    size = ImageSize(clip.size.width, clip.size.height)
    (rows, columns), overview_tokens, slice_tokens = count_visual_tokens(info, size, slices, downsample_mode)
    encoded = overview_tokens + rows * columns * slice_tokens
    markers = 2 + 2 * rows * columns + max(0, rows - 1)
    return clip.frames * encoded, clip.frames * (encoded + markers)


def _check_room(counts: Sequence[tuple[int, int]], most_tokens: int, context: int) -> None:
    """Refuses videos that are sure not to fit. It leaves the text out, since the room for that was a guess."""
    largest = max(encoded for encoded, _ in counts)
    if largest > most_tokens:
        raise BadRequest(
            f"messages: one video needs {largest:,} tokens, and the limit is {most_tokens:,}. Send a shorter one, or "
            "cut it into fewer slices; or raise max_num_batched_tokens on the server",
            "messages",
        )
    total = sum(in_prompt for _, in_prompt in counts)
    if total >= context:
        raise BadRequest(
            f"messages: the videos need {total:,} tokens, and this model's context limit is {context:,}; "
            "send fewer or shorter ones",
            "messages",
            "context_length_exceeded",
        )
