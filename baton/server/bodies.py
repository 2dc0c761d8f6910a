"""Reads a request's body, JSON or multipart, into one flat set of fields."""

import codecs
import re
from collections.abc import Iterable
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from baton.errors import BadRequest

Fields = dict[str, Any]

NESTS = ("extra_body", "extra_params")
LARGEST_TEXT_PART = 70 << 20  # a data URL of 50 MB


async def read_fields(request: Request) -> Fields:
    """The contents of `extra_body` and `extra_params` join the top level, and nulls are dropped."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_part_size=LARGEST_TEXT_PART) as form:
            pairs = [
                (key, value if isinstance(value, str) else await value.read()) for key, value in form.multi_items()
            ]
        return flatten(unfold_form(pairs))
    return flatten(_parse_object(await request.body(), None))


def flatten(fields: Fields) -> Fields:
    fields = dict(fields)
    for nest in NESTS:
        nested = fields.pop(nest, None) or {}
        nested = _parse_object(nested.encode(), nest) if isinstance(nested, str) else nested
        if not isinstance(nested, dict):
            raise BadRequest(f"{nest} must be a JSON object", nest)
        fields |= {name: value for name, value in nested.items() if value is not None}
    return {name: value for name, value in fields.items() if value is not None}


def unfold_form(pairs: Iterable[tuple[str, str | bytes]]) -> Fields:
    """Undoes the ways in which clients put nested values into a form. Pictures gather under `images`, in order."""
    fields: Fields = {}
    for key, text in pairs:
        # Nests join the top level anyway, so of `extra_params[think]` only the last name matters.
        name = [key, *re.findall(r"[^\[\]]*[^\[\]\d][^\[\]]*", key)][-1]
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


def _parse_object(data: bytes, param: str | None) -> Fields:
    try:
        value = from_json(data.removeprefix(codecs.BOM_UTF8))  # unlike `json`, it refuses half of a surrogate pair
    except ValueError as error:
        raise BadRequest(f"{param or 'The body'} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise BadRequest(f"{param or 'The body'} must be a JSON object", param)
    return value
