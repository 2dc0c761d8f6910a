"""The gateway's connections: never more than its files allow, and none that stays without asking for anything."""

import asyncio
import json
import resource
from collections import Counter
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

OPEN_FILES = 65536
OTHER_FILES = 256  # Ray's sockets, logs and pipes
FILES_FOR_EACH = 2  # its socket, and a body on the disk or a download
HEAD_SECONDS = 10  # for a new connection to send its request's headers
READING_SECONDS = 600  # for a client to read an answer that has been written whole
IDLE_SECONDS = 120  # of a connection between requests; clients' pools keep one for up to 90

MESSAGE = "The server has as many connections as it can hold. Try again soon."
BODY = json.dumps(
    {"error": {"message": MESSAGE, "type": "server_error", "param": None, "code": "too_many_connections"}}
)
REFUSAL = (
    "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 5\r\nconnection: close\r\n"
    f"content-length: {len(BODY)}\r\n\r\n{BODY}"
).encode()


def allow_open_files() -> int:
    """Raises this process's limit on open files as far as is useful, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft := max(soft, min(hard, OPEN_FILES)), hard))
    return soft


class Connection(H11Protocol):
    """uvicorn's connection, with a bound on their number. Its other parser loses a body that offers `Upgrade: h2c`."""

    most: ClassVar[int]
    # Those without a request, the oldest first, each with the timer that closes it.
    idle: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}

    @classmethod
    def fit_to(cls, open_files: int) -> None:
        cls.most = max(1, (open_files - OTHER_FILES) // FILES_FOR_EACH)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > self.most and self._make_room() is self:
            return
        self.idle[self] = self.loop.call_later(HEAD_SECONDS, self._drop)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self._stop_timer()

    def on_response_complete(self) -> None:
        """Starts the wait for the next request. uvicorn's own timer would end with that request's first byte."""
        self._stop_timer()
        if not self.transport.is_closing():
            seconds = READING_SECONDS if self.transport.get_write_buffer_size() else IDLE_SECONDS + HEAD_SECONDS
            self.idle[self] = self.loop.call_later(seconds, self._drop)
        super().on_response_complete()

    def handle_websocket_upgrade(self, event: Any) -> None:
        self._stop_timer()
        super().handle_websocket_upgrade(event)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _make_room(self) -> "Connection":
        """Closes one connection and returns it: an idle one, or else one of the address that has most."""
        if idle := next((one for one in self.idle if not one.transport.get_write_buffer_size()), None):
            idle._drop()
            return idle
        others = [one for one in self.connections if isinstance(one, Connection) and one.cycle]
        counts = Counter(one._address for one in others)
        if others and max(counts.values()) > counts[self._address] + 1:
            busiest = max(others, key=lambda one: (counts[one._address], not one.cycle.response_started))
            busiest._drop()
            return busiest
        self.connections.discard(self)
        self.transport.write(REFUSAL)
        self.transport.close()
        return self

    @property
    def _address(self) -> str:
        return self.client[0] if self.client else ""

    def _drop(self) -> None:
        self._stop_timer()
        self.connections.discard(self)
        self.transport.abort()

    def _stop_timer(self) -> None:
        if timer := self.idle.pop(self, None):
            timer.cancel()
