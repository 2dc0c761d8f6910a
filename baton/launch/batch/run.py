"""Sends each line that has no result yet, many at a time, so that every stage has work."""

import asyncio
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx
from tqdm import tqdm

from baton.errors import ApiError, BadRequest, StartError
from baton.launch.batch.lines import ROUTES, Line, Request, parse_line, read_lines, request_of
from baton.launch.batch.results import RESULTS, Results, open_results
from baton.launch.connections import allow_open_files
from baton.launch.keys import new_key
from baton.launch.process import ServerProcess
from baton.tasks import gather

LOG_SECONDS = 10  # between two reports of progress, where there is no terminal to redraw one
LONGEST_PAUSE = 5  # after a 429; the stages should not run dry meanwhile


@dataclass(frozen=True)
class Batch:
    model: str
    input: Path
    output: Path
    task: str | None
    fields: Mapping[str, Any]
    concurrency: int

    def lines(self) -> Iterator[Line]:
        return read_lines(self.input, [self.model, self.task], self.fields)


def run_batch(batch: Batch, flags: Sequence[str]) -> int:
    """Answers a batch, and returns how many of its lines failed. `flags` are for `baton serve`."""
    if not batch.input.is_file():
        raise StartError(f"--input: {batch.input} is not a file")
    try:
        with open_results(batch.output) as results:
            are_done = Counter(line.id in results.done for line in batch.lines())
            total, left = are_done.total(), are_done[False]
            failed = _serve_and_send(batch, flags, results, total, left) if left else 0
    except OSError as error:
        raise StartError(f"{error.filename or batch.output}: {error.strerror}") from None
    advice = f"; {failed:,} failed, and the same command tries those again" if failed else ""
    print(f"{total - failed:,} of {total:,} lines have their result in {batch.output / RESULTS}{advice}")
    return failed


def _serve_and_send(batch: Batch, flags: Sequence[str], results: Results, total: int, left: int) -> int:
    def show(line: str) -> None:
        if not line.startswith(("  # ", "  curl ", "  The playground", "Ready at")):  # those are for other clients
            tqdm.write(line.rstrip(), file=sys.stderr)

    allow_open_files()
    key = new_key()
    arguments, environment = (*flags, "--host=127.0.0.1", "--", batch.model), os.environ | {"BATON_API_KEY": key}
    with ServerProcess(*arguments, env=environment, on_line=show) as server:
        try:
            url = server.wait_until_ready(seconds=None)
        except StartError:
            raise StartError("The model could not be started") from None  # it has shown why
        pace = 0.1 if sys.stderr.isatty() else LOG_SECONDS
        with tqdm(total=total, initial=total - left, unit="line", mininterval=pace, smoothing=0) as progress:
            return asyncio.run(_Sender(batch, results, progress, url, key).send_all())


class _Sender:
    def __init__(self, batch: Batch, results: Results, progress: tqdm, url: str, key: str) -> None:
        self._batch, self._results, self._progress, self._failed = batch, results, progress, 0
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"authorization": f"Bearer {key}"},
            timeout=None,  # the server gives up what does not advance
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def send_all(self) -> int:
        lines = (line for line in self._batch.lines() if line.id not in self._results.done)

        async def work(task: str) -> None:
            for line in lines:
                await self._answer(line, task)
                self._progress.update()

        async with self._client:
            task = self._batch.task or await self._usual_task()
            await gather(work(task) for _ in range(self._batch.concurrency))
        return self._failed

    async def _usual_task(self) -> str:
        tasks = (await self._client.get("/v1/models")).json()["data"][0]["tasks"]
        return next((task for task in ROUTES if task in tasks), "chat")

    async def _answer(self, line: Line, task: str) -> None:
        custom_id = None
        try:
            given = parse_line(line.text, self._batch.input)
            custom_id = given.get("custom_id") if isinstance(given, dict) else None
            request = request_of(given, task, self._batch.fields)
            self._results.add_answer(line, custom_id, request, await self._send(request))
        except ApiError as error:
            self._failed += 1
            self._results.add_error(
                line, custom_id, {"message": error.message, "param": error.param, "code": error.code}
            )
            tqdm.write(f"Line {line.number}: {error.message}", file=sys.stderr)

    async def _send(self, request: Request) -> httpx.Response:
        try:
            while (response := await self._post(request)).status_code == 429:  # noqa: ASYNC110
                await asyncio.sleep(min(float(response.headers["retry-after"]), LONGEST_PAUSE))
        except httpx.ConnectError:
            raise StartError("The server has stopped. The same command goes on where it was") from None
        except httpx.HTTPError:
            raise ApiError("The answer broke off before its end.") from None
        if response.is_error:
            error = response.json()["error"]
            raise ApiError(error["message"], error["param"], error["code"])
        return response

    async def _post(self, request: Request) -> httpx.Response:
        """Posts JSON, or a form if there is a recording to upload."""
        if not (path := request.recording(self._batch.input.parent)):
            return await self._client.post(request.route, json=request.body)
        others = json.dumps({name: value for name, value in request.body.items() if name != "file"})
        with _open_recording(path) as recording:
            return await self._client.post(request.route, data={"extra_body": others}, files={"file": recording})


def _open_recording(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise BadRequest(f"file: it cannot be read: {error}", "file") from None
