"""What the parts of a session share: its socket, and the tasks that end with that."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from fastapi import WebSocket, WebSocketDisconnect

from baton.errors import TimedOut
from baton.server.pipelines.catalog import Catalog
from baton.server.pipelines.context import CURRENT, RequestContext
from baton.server.routes.items import new_id

Result = TypeVar("Result")


class Connection:
    def __init__(self, socket: WebSocket) -> None:
        self.context = CURRENT.get()  # of the socket as a whole
        self.catalog: Catalog = socket.app.state.catalog
        self.new_request: Callable[[], AbstractContextManager[RequestContext]] = socket.scope["new_request"]
        self._socket = socket
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended = asyncio.Future[BaseException | None]()

    async def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Runs until `main` ends, the client leaves or any task fails, and then ends all the tasks."""
        try:
            self.start(main).add_done_callback(lambda _: self._end(None))
            if error := await self._ended:
                raise error
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._note_end)
        return task

    async def emit(self, kind: str, **fields: Any) -> None:
        """Sends the client an event, unless it has gone."""
        try:
            if not self._ended.done():
                await self._socket.send_text(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))
        except (WebSocketDisconnect, RuntimeError):  # the second, if the server has closed the socket
            self._end(None)
        except TimeoutError:
            self._end(TimedOut("The client has stopped reading."))

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self._end(task.exception())

    def _end(self, error: BaseException | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
