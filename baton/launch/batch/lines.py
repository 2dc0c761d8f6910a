"""Reads a file of requests: OpenAI's batch lines, bare bodies, or one prompt a line."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from baton.errors import BadRequest, StartError
from baton.models.speech import with_a_voice

ROUTES = {  # by task; a model's first task in this order is its usual one
    "draw": "/v1/images/generations",
    "speak": "/v1/audio/speech",
    "chat": "/v1/chat/completions",
    "transcribe": "/v1/audio/transcriptions",
    "embed": "/v1/embeddings",
}
OTHER_ROUTES = ("/v1/completions", "/v1/responses", "/v1/images/edits", "/v1/audio/translations")
TEXT_FIELDS = {"draw": "prompt", "speak": "input", "transcribe": "file", "embed": "input"}
URLS = ("http://", "https://", "data:")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
# How a line begins that is meant as JSON. In a file of JSON, that includes the scraps around it, which are no prompts.
JSON_IN_TEXT, JSON_IN_JSON = re.compile(r'\{\s*"'), re.compile(r'[][{}"]|```|//')
UTF_16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    id: str  # the same in any run that asks the same, wherever the line then stands


@dataclass(frozen=True)
class Request:
    route: str
    body: dict[str, Any]

    def recording(self, folder: Path) -> Path | None:
        """The file to upload, if the request names one. A relative path is taken from `folder`."""
        path = self.body.get("file")
        if self.route.startswith("/v1/audio/trans") and isinstance(path, str) and not path.startswith(URLS):
            return folder / os.path.expanduser(path)
        return None


def read_lines(file: Path, settings: object, fields: Mapping[str, Any]) -> Iterator[Line]:
    """The lines that are not blank. `fields` lie under their own, and `settings` is all else that results depend on."""
    seen = Counter[bytes]()
    with file.open(encoding="utf-8", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if number == 1 and line.startswith(UTF_16_MARKS):  # whose lines would not even end where they should
                raise StartError(f"--input: {file} is in UTF-16. Save it as UTF-8")
            if text := line.removeprefix("\ufeff").strip():  # on any line, since files may have been joined
                asked = [settings, fields, text, _stamp_of_recording(text, file, fields)]
                digest = hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest()
                seen[digest] += 1  # the same prompt twice asks for two results
                yield Line(number, text, hashlib.sha256(b"%d %s" % (seen[digest], digest)).hexdigest()[:16])


def _stamp_of_recording(text: str, file: Path, fields: Mapping[str, Any]) -> tuple[str, int, int] | None:
    """What tells the recording that a line names, if it does, from another of the same name."""
    with suppress(BadRequest, OSError, ValueError):
        path = request_of(parse_line(text, file), "transcribe", fields).recording(file.parent)
        if path and path.is_file():
            return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns
    return None


def parse_line(text: str, file: Path) -> str | dict[str, Any]:
    """A line's prompt or object. In a file of JSON lines, a prompt may also be in quotes."""
    if re.search("[\0\udc80-\udcff]", text):
        raise BadRequest("This line is not in UTF-8. Save the file so")
    if not (JSON_IN_JSON if file.suffix.lower() in JSON_SUFFIXES else JSON_IN_TEXT).match(text):
        return text
    try:
        given = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise BadRequest(f"This line is not valid JSON: {error}".replace("at line 1 ", "at ")) from None
    if not isinstance(given, str | dict):
        raise BadRequest("This line is neither a JSON object nor a prompt. Put each request on a line of its own")
    return given


def request_of(given: str | dict[str, Any], task: str, fields: Mapping[str, Any]) -> Request:
    """What a line asks for. `task` is for one that names no route, and `fields` lie under its own."""
    route = ROUTES[task]
    body: object = given
    if isinstance(given, str):
        body = {"messages": [{"role": "user", "content": given}]} if task == "chat" else {TEXT_FIELDS[task]: given}
    elif "body" in given or "custom_id" in given:
        route, body = given.get("url", route), given.get("body")
        if route not in (*ROUTES.values(), *OTHER_ROUTES) or str(given.get("method", "POST")).upper() != "POST":
            raise BadRequest(f"url: expected a POST to one of {', '.join((*ROUTES.values(), *OTHER_ROUTES))}", "url")
    if not isinstance(body, dict):
        raise BadRequest("body: expected a JSON object", "body")
    body = {**fields, **body, "stream": False, "stream_format": None}
    if route.startswith("/v1/images/"):
        body["response_format"] = "b64_json"  # a link would end with the server
    if route == ROUTES["speak"]:
        body = with_a_voice(body)
    try:
        json.dumps(body, allow_nan=False)
    except ValueError:
        raise BadRequest("This request has a number that is infinite, or NaN") from None
    return Request(route, body)
