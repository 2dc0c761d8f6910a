"""Reads a request's body, JSON or multipart, into one flat set of fields."""

import math
import re
from collections.abc import Iterable
from contextlib import aclosing
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import UploadFile

from baton.config import LimitsConfig
from baton.errors import BadRequest, UnknownEncoding
from baton.server.media.intake import MediaReader, check_count
from baton.server.routes.json_body import NESTS, check_values, parse_apart, parse_object

SMALL_BYTES = 256 << 10  # of a body that is parsed on the event loop
IN_MEMORY_BYTES = 16 << 20  # of one that is parsed in a thread; a larger one lies on the disk, for another process
PARSING_FACTOR = 3  # a body's text, its values, and its media


async def read_fields(request: Request, media: MediaReader) -> dict[str, Any]:
    """Reads a body within the limits. The contents of `extra_body` and `extra_params` join the top level."""
    if (encoding := request.headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise UnknownEncoding(f"The body has the Content-Encoding {encoding[:40]}. Send it uncompressed.")
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _read_form(request, media)
    return await _read_json(request, media)


async def _read_json(request: Request, media: MediaReader) -> dict[str, Any]:
    limits, size = media.limits, 0
    body = UploadFile(SpooledTemporaryFile(min(IN_MEMORY_BYTES, limits.text_bytes)))  # type: ignore[arg-type]  # noqa: SIM115
    try:
        async with aclosing(request.stream()) as pieces:
            async for piece in pieces:
                size += len(piece)
                await body.write(piece)
        await body.seek(0)
        if size <= min(IN_MEMORY_BYTES, limits.text_bytes):
            return await parse_message(await body.read(), media)
        apart = partial(parse_apart, body.file, limits.json_values, limits.text_bytes)
        fields, media.taken_out = await media.work(apart, PARSING_FACTOR * size)
        return await media.work(partial(_checked, fields, limits), memory=0)
    finally:
        await body.close()


async def parse_message(data: bytes, media: MediaReader) -> dict[str, Any]:
    """The fields of a body, or of a socket's message, that is small enough for this process to parse."""
    parse = partial(_parse, data, media.limits)
    return parse() if len(data) <= SMALL_BYTES else await media.work(parse, PARSING_FACTOR * len(data))


def _parse(data: bytes, limits: LimitsConfig) -> dict[str, Any]:
    check_values([data], limits.json_values)
    return _checked(parse_object(data, None), limits)


def _checked(fields: dict[str, Any], limits: LimitsConfig) -> dict[str, Any]:
    check_values([fields.get(nest) for nest in NESTS], limits.json_values)
    fields = flatten(fields)
    for name, value in fields.items():
        _check_nesting(name, value, limits.json_depth)
    return fields


async def _read_form(request: Request, media: MediaReader) -> dict[str, Any]:
    """Reads a form. Of a file that is too large, just enough is read for its refusal."""
    limits = media.limits

    def most_bytes(key: str) -> int:
        return limits.recording_bytes if key == "file" else limits.media_bytes

    def read(parts: list[tuple[str, str | UploadFile]]) -> dict[str, Any]:
        told = [(key, _text_or_file(key, one) if isinstance(one, str) else one) for key, one in parts]
        texts = [value for _, value in told if isinstance(value, str)]
        check_values(texts, limits.json_values)
        check_count(limits, len(told) - len(texts), "images")
        pairs = [(key, one.file.read(most_bytes(key) + 1) if isinstance(one, UploadFile) else one) for key, one in told]
        return _checked(unfold_form(pairs), limits)

    async with request.form(max_part_size=limits.media_bytes * 3 // 2) as form:
        return await media.work(partial(read, form.multi_items()), memory=0)


def _text_or_file(key: str, text: str) -> str | bytes:
    """Reads a part that has no file name. Every file of media has a zero byte, and no address or number does.

    Starlette has decoded such a file as Latin-1, since it is not UTF-8.
    """
    return text.encode("latin-1", errors="replace") if "\0" in text and not key.endswith("prompt") else text


def _check_nesting(name: str, value: Any, depth: int) -> None:
    level = [value]
    for _ in range(depth):
        if any(isinstance(one, float) and not math.isfinite(one) for one in level):
            raise BadRequest(f"{name}: every number must be finite", name)
        nests = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        if not (level := [one for nest in nests for one in nest]):
            return
    raise BadRequest(f"{name}: it is nested deeper than the limit of {depth} levels", name)


def flatten(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for nest in NESTS:
        nested = fields.pop(nest, None) or {}
        nested = parse_object(nested.encode(), nest) if isinstance(nested, str) else nested
        if not isinstance(nested, dict):
            raise BadRequest(f"{nest} must be a JSON object", nest)
        fields |= {name: value for name, value in nested.items() if value is not None}
    return {name: value for name, value in fields.items() if value is not None}


def unfold_form(pairs: Iterable[tuple[str, str | bytes]]) -> dict[str, Any]:
    """Undoes the ways in which clients put nested values into a form. Pictures gather under `images`, in order."""
    fields: dict[str, Any] = {}
    for key, text in pairs:
        # Nests join the top level anyway, so of `extra_params[think]` only the last name matters.
        names = [part for part in re.split(r"[\[\]]", key) if part and not part.isdecimal()]
        name = names[-1] if names else key
        if name in ("image", "images", "image_url", "url"):
            value = _form_value(name, text)
            fields.setdefault("images", []).extend(value if isinstance(value, list) else [value])
        elif re.search(r"\[\d*\]$", key):
            fields[name] = [*earlier, text] if isinstance(earlier := fields.get(name), list) else [text]
        else:
            fields[name] = _form_value(name, text)
    return fields


def _form_value(name: str, text: str | bytes) -> Any:
    if isinstance(text, bytes) or name.endswith("prompt"):
        return text
    try:
        return from_json(text) if text.lstrip().startswith(("[", "{")) or text == "null" else text or None
    except ValueError:
        return text
