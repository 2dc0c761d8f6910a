"""Reads a request's body, JSON or multipart, into one flat set of fields."""

import asyncio
import codecs
import math
import re
from collections.abc import Iterable, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from baton.config import LimitsConfig
from baton.errors import BadRequest, TooLarge, UnknownEncoding
from baton.server.media.intake import check_count

NESTS = ("extra_body", "extra_params")
IN_MEMORY_BYTES = 16 << 20  # of a body that may yet turn out too large


async def read_fields(request: Request, limits: LimitsConfig) -> dict[str, Any]:
    """Reads a body within the limits. The contents of `extra_body` and `extra_params` join the top level."""
    if (encoding := request.headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise UnknownEncoding(f"The body has the Content-Encoding {encoding[:40]}. Send it uncompressed.")
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        fields = unfold_form(await _read_form(request, limits))
    else:
        data = await _read_body(request)
        _check_values([data], limits)
        fields = _parse_object(data, None)
    _check_values([fields.get(nest) for nest in NESTS], limits)
    fields = flatten(fields)
    for name, value in fields.items():
        _check_nesting(name, value, limits.json_depth)
    return fields


async def _read_body(request: Request) -> bytes:
    with SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        async for piece in request.stream():
            file.write(piece)
        is_small = file.tell() < IN_MEMORY_BYTES
        file.seek(0)
        return file.read() if is_small else await asyncio.to_thread(file.read)


async def _read_form(request: Request, limits: LimitsConfig) -> list[tuple[str, str | bytes]]:
    """The parts of a form, in order. Of a file that is too large, just enough is read for its refusal."""
    async with request.form(max_part_size=limits.media_bytes * 3 // 2) as form:
        parts = [(key, _text_or_file(key, one) if isinstance(one, str) else one) for key, one in form.multi_items()]
        texts = [value for _, value in parts if isinstance(value, str)]
        _check_values(texts, limits)
        check_count(limits, len(parts) - len(texts), "images")
        return [
            (key, value if isinstance(value, str | bytes) else await value.read(limits.media_bytes + 1))
            for key, value in parts
        ]


def _text_or_file(key: str, text: str) -> str | bytes:
    """Reads a part that has no file name. Every picture's file has a zero byte, and no address or number does.

    Starlette has decoded such a file as Latin-1, since it is not UTF-8.
    """
    return text.encode("latin-1", errors="replace") if "\0" in text and not key.endswith("prompt") else text


def _check_values(texts: Sequence[Any], limits: LimitsConfig) -> None:
    """Refuses JSON with too many values, by its commas and brackets: parsed, it takes thirty times the room."""
    marks = sum(one.count(mark) for one in texts if isinstance(one, str) for mark in ",[{")
    marks += sum(one.count(mark) for one in texts if isinstance(one, bytes) for mark in b",[{")
    if marks > limits.json_values:
        message = f"The body has more than the limit of {limits.json_values:,} JSON values."
        raise TooLarge(message, code="body_too_large")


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
        nested = _parse_object(nested.encode(), nest) if isinstance(nested, str) else nested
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


def _parse_object(data: bytes, param: str | None) -> dict[str, Any]:
    try:
        value = from_json(data.removeprefix(codecs.BOM_UTF8))  # unlike `json`, it refuses half of a surrogate pair
    except ValueError as error:
        raise BadRequest(f"{param or 'The body'} is not valid JSON: {_explain(error)}", param) from None
    if not isinstance(value, dict):
        raise BadRequest(f"{param or 'The body'} must be a JSON object", param)
    return value


def _explain(error: ValueError) -> str:
    if re.search("surrogate|end of hex escape|unicode code point", str(error)):
        return f"a text is not in UTF-8, or was cut in the middle of a character, such as an emoji ({error})"
    return str(error)
