"""Parses a JSON body. A large one is parsed by this file as a process of its own, which also decodes its media.

A parser holds Python's lock from start to end, so even in a thread it would stall every stream of the gateway.
"""

import codecs
import hashlib
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

from pydantic_core import from_json

from baton.errors import ApiError, BadRequest, TooLarge
from baton.server.media.data_urls import FRAME_LIST, TAKEN_OUT, as_data_url, decode_data_url

NESTS = ("extra_body", "extra_params")
# The keys under which each level of a body may have media. Elsewhere, a data: URL is text.
IN_BODY, IN_PART = ("image", "images", "url", "ref_audio", "file"), ("image_url", "video_url", "audio_url")
IN_SOURCE = ("url", "image_url")


def check_values(texts: Sequence[Any], most: int) -> None:
    """Refuses JSON with too many values, by its commas and brackets: parsed, it takes thirty times the room."""
    marks = sum(one.count(mark) for one in texts if isinstance(one, str) for mark in ",[{")
    marks += sum(one.count(mark) for one in texts if isinstance(one, bytes) for mark in b",[{")
    if marks > most:
        raise TooLarge(f"The body has more than the limit of {most:,} JSON values.", code="body_too_large")


def parse_object(data: bytes, param: str | None) -> dict[str, Any]:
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


def parse_apart(file: IO[bytes], most_values: int, most_text: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The fields of the body in a file, and its media by the URLs that now stand for them. It blocks."""
    command = [sys.executable, "-P", "-m", __name__, str(most_values), str(most_text)]
    with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, start_new_session=True) as parser:
        assert parser.stdout is not None
        if isinstance(outcome := pickle.load(parser.stdout), ApiError):
            raise outcome
        fields, sizes = outcome
        return pickle.loads(fields), {url: parser.stdout.read(size) for url, size in sizes.items()}


class _Media:
    """Takes the data: URLs out of a parsed body, wherever a route would read media."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.files: dict[str, bytes] = {}
        for level in (fields, *map(fields.get, NESTS)):
            self._replace(level, IN_BODY)
        for param in ("messages", "input"):
            for message in _items(fields, param):
                self._replace(message, ("images",), param)
                self._replace_bare(message, "result", param)
                for part in _items(message, "content"):
                    self._replace(part, IN_PART, param)
                    self._replace_bare(part.get("input_audio") if isinstance(part, dict) else None, "data", param)

    def _replace_bare(self, level: Any, key: str, param: str) -> None:
        if isinstance(level, dict) and isinstance(level.get(key), str):
            level[key] = self._without_data(as_data_url(level[key]), param)

    def _replace(self, level: Any, keys: Sequence[str], param: str | None = None) -> None:
        for key in keys:
            if isinstance(level, dict) and key in level:
                level[key] = self._without_data(level[key], param or key)

    def _without_data(self, source: Any, param: str) -> Any:
        if isinstance(source, list):
            return [self._without_data(one, param) for one in source]
        self._replace(source, IN_SOURCE, param)
        if not isinstance(source, str) or source[:5].lower() != "data:" or source.startswith(FRAME_LIST):
            return source
        try:
            data = decode_data_url(source)
        except ValueError:
            raise BadRequest(f"{param}: the data: URL is not valid base64", param) from None
        self.files[url := TAKEN_OUT + hashlib.sha256(data).hexdigest()] = data
        return url


def _items(level: Any, key: str) -> list[Any]:
    return level[key] if isinstance(level, dict) and isinstance(level.get(key), list) else []


def _main(most_values: int, most_text: int) -> None:
    """Reads a body from the standard input, and writes what `parse_apart` reads."""
    try:
        check_values([data := sys.stdin.buffer.read()], most_values)
        fields = parse_object(data, None)
        del data
        files, pickled = _Media(fields).files, pickle.dumps(fields)
        if len(pickled) > most_text:
            message = f"Without its media, the body is larger than the limit of {most_text:,} bytes."
            raise TooLarge(message, code="body_too_large")
    except ApiError as error:
        return pickle.dump(error, sys.stdout.buffer)
    pickle.dump((pickled, {url: len(file) for url, file in files.items()}), sys.stdout.buffer)
    sys.stdout.buffer.writelines(files.values())


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
