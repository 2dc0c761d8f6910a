"""Between Baton and vLLM's serving code: a client's fields become its requests, and its errors become ours."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pydantic import BaseModel
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from baton.errors import ApiError, BadRequest, Unavailable, not_finite
from baton.folders import is_disk_full
from baton.stages.ar.config import ChatConfig
from baton.stages.ar.generate import engine_seed
from baton.validation import Schema, parse_fields

# These reach the connector, or vLLM's caches and request table, which all clients share.
INTERNAL_FIELDS = {"kv_transfer_params", "ec_transfer_params", "vllm_xargs", "mm_payload", "request_id"}
# vLLM's validators raise these, as they look into some fields before their type is known.
UNCHECKED = (AttributeError, TypeError, LookupError)
TOO_LONG = re.compile("maximum context length|maximum model length|greater than max_model_len")  # as vLLM words it


def parse_request(schema: type[Schema], body: Mapping[str, Any]) -> Schema:
    fields = {name: body[name] for name in (schema.model_fields.keys() & body.keys()) - INTERNAL_FIELDS}
    try:
        request = parse_fields(schema, fields | ({"seed": engine_seed(-1)} if fields.get("seed") == -1 else {}))
    except UNCHECKED:
        name = next((name for name in fields if _crashes_validator(schema, {name: fields[name]})), None)
        raise BadRequest(f"{name or 'A field'}: this is not a value of the right kind", name) from None
    for name in fields:  # a string such as "nan" is a number only now
        value = getattr(request, name)
        if isinstance(value, dict):
            value = list(value.values())
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float) and name != "seed" and not _is_in_range(name, number):
                raise BadRequest(f"{name}: the number is out of range", name)
    # OpenAI's types check a message's parts late, and know no decoded picture. vLLM's parser checks them again.
    for message, given in zip(getattr(request, "messages", ()), fields.get("messages", ()), strict=True):
        if isinstance(given.get("content"), list):
            message["content"] = given["content"]
    return request


def _crashes_validator(schema: type[BaseModel], fields: Mapping[str, Any]) -> bool:
    try:
        schema.model_validate(fields)
    except Exception as error:
        return isinstance(error, UNCHECKED)
    return False


def _is_in_range(name: str, number: float) -> bool:
    """Whether the engine can hold a number. It keeps them in 32 bits, where a tiny divisor is zero."""
    return abs(number) < 2**31 and not (name in ("repetition_penalty", "top_p") and 0 < number < 1e-9)


async def answer_of(create: Callable[[], Awaitable[Any]]) -> Any:
    """What one of vLLM's serving methods returns, unless that is an error."""
    try:
        response = await create()
    except Exception as error:
        if isinstance(error, ApiError) or is_disk_full(error):
            raise
        raise own_error(create_error_response(error)) from None
    if isinstance(response, ErrorResponse):
        raise own_error(response)
    return response


def own_error(response: ErrorResponse) -> Exception:
    message = re.split(r" on data=|\n\n  File ", response.error.message)[0]  # after which come the prompt, or paths
    for name in ChatConfig.model_fields:
        message = message.replace(f"--{name.replace('_', '-')}", f"stages.ar.chat.{name}")
    code = response.error.code
    if code in (429, 503):
        return Unavailable(message, response.error.param)
    if unread := re.match(r"At most 0 (\w+)\(s\)", message):
        return BadRequest(f"messages: this model does not read {unread[1]}", "messages", "unsupported_media")
    if code < 500 or code == 501:
        return BadRequest(
            message, response.error.param, "context_length_exceeded" if TOO_LONG.search(message) else None
        )
    return ApiError(message) if message == not_finite("answer").message else RuntimeError(message)  # only logged
