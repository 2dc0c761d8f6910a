"""The output folder: a line in `results.jsonl` for each request, and its pictures and sound as files beside that."""

import base64
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx
from filelock import FileLock, Timeout

from baton.errors import StartError
from baton.launch.batch.lines import Line, Request

RESULTS = "results.jsonl"
SUFFIXES = {"audio/mpeg": "mp3", "audio/ogg": "opus"}  # where the media type does not end in it


class Results:
    """A result's line is written after its files, so a line that is there stands for a whole result."""

    def __init__(self, folder: Path, file: IO[str], done: set[str]) -> None:
        self._folder, self._file, self.done = folder, file, done

    def add_answer(self, line: Line, custom_id: object, request: Request, response: httpx.Response) -> None:
        files: list[str] = []

        def save(content: bytes, suffix: str) -> str:
            files.append(f"{line.number:06}-{line.id[:8]}{f'-{len(files) + 1}' if files else ''}.{suffix}")
            (self._folder / files[-1]).write_bytes(content)
            return files[-1]

        kind = response.headers["content-type"].partition(";")[0]
        body: Any
        if kind == "application/json":
            _move_media_to_files(body := response.json(), request, save)
        elif kind.startswith("audio/"):
            body = {"file": save(response.content, SUFFIXES.get(kind, kind.removeprefix("audio/")))}
            body["seed"] = int(response.headers["x-seed"])
        else:
            body = {"text": response.text}
            if (format := request.body.get("response_format")) in ("srt", "vtt"):
                body["file"] = save(response.content, format)
        answer = {"status_code": response.status_code, "request_id": response.headers["x-request-id"], "body": body}
        self._add(line, custom_id, files=files, response=answer, error=None)

    def add_error(self, line: Line, custom_id: object, error: dict[str, Any]) -> None:
        self._add(line, custom_id, files=[], response=None, error=error)

    def _add(self, line: Line, custom_id: object, **outcome: object) -> None:
        self._file.write(json.dumps({"id": line.id, "line": line.number, "custom_id": custom_id, **outcome}) + "\n")
        self._file.flush()


@contextmanager
def open_results(folder: Path) -> Iterator[Results]:
    """Opens a folder for this run alone. Of an earlier run's results, it keeps all but those to be tried again."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{RESULTS}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise StartError(f"Another run is writing to {folder}") from None
    try:
        done = _keep_answers(folder / RESULTS)
        with (folder / RESULTS).open("a", encoding="utf-8") as file:
            yield Results(folder, file, done)
    finally:
        lock.release()


def _keep_answers(file: Path) -> set[str]:
    """Drops the errors, and a last line that was cut off. Returns the ids of the rest."""
    file.touch()
    done, kept = set(), file.with_name(f".{RESULTS}.new")
    with file.open("rb") as lines, kept.open("wb") as copy:
        for number, text in enumerate(lines, 1):
            result = None
            with suppress(ValueError):
                result = json.loads(text)
            if not (isinstance(result, dict) and result.keys() >= {"id", "line", "error"}):
                if text.isspace() or (not text.endswith(b"\n") and b'{"id": "'.startswith(text[:8])):
                    continue
                kept.unlink()
                raise StartError(f"Line {number} of {file} is no result of `baton run`. Choose another --output")
            if not result["error"]:
                done.add(result["id"])
                copy.write(text.rstrip() + b"\n")
    kept.replace(file)
    return done


def _move_media_to_files(body: dict[str, Any], request: Request, save: Callable[[bytes, str], str]) -> None:
    """Replaces the base64 of each picture and sound in an answer by the name of its `file`."""

    def move(holder: dict[str, Any], key: str, suffix: str) -> None:
        holder["file"] = save(base64.b64decode(holder.pop(key).rpartition(",")[2]), suffix)

    for image in body.get("data", ()):
        if "b64_json" in image:
            move(image, "b64_json", body["output_format"])
    for item in body.get("output", ()):
        if item.get("result"):
            move(item, "result", item["output_format"])
    for message in (choice.get("message", {}) for choice in body.get("choices", ())):
        parts = message["content"] if isinstance(message.get("content"), list) else message.get("images", ())
        for image in (part["image_url"] for part in parts):
            move(image, "url", image["url"].partition(";")[0].removeprefix("data:image/"))
        if message.get("audio"):
            move(message["audio"], "data", (request.body.get("audio") or {}).get("format") or "wav")
