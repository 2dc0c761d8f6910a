"""The port of `baton serve`, and the gateway that answers on it."""

import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from baton.errors import ClusterLost, StartError, Unavailable
from baton.launch.connections import IDLE_SECONDS, Connection, allow_open_files
from baton.launch.lifetime import Stopped
from baton.processes import keep_imports

SHORT_DRAIN_SECONDS = 5  # for running requests, after Ctrl-C or the loss of the cluster
FAREWELL_SECONDS = 2  # for the errors of those that outlast the drain
UNSENT_BYTES = 64 << 10  # that the kernel takes for a client that does not read; by default, minutes of speech


@contextmanager
def serving(app: Any, listener: socket.socket) -> Iterator[threading.Event]:
    """Serves `app` from another thread, so that this one keeps the signals. The event is set when serving ends."""
    state = app.state.gateway
    options: dict[str, Any] = (
        {"log_level": "info"} if state.config.verbose else {"log_config": None, "access_log": False}
    )
    # uvloop accepts one connection at a time, so each is counted before the next takes a file.
    options |= {"http": Connection, "loop": "uvloop", "timeout_keep_alive": IDLE_SECONDS}
    options |= {"ws_per_message_deflate": False}  # sound hardly shrinks, and would be compressed on the event loop
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **options))
    Connection.fit_to(allow_open_files())
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    listener.listen(2048)
    keep_imports()
    ended, seconds = threading.Event(), 0.0

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()

    threading.Thread(target=run, name="gateway", daemon=True).start()
    try:
        yield ended
    except (Stopped, ClusterLost) as cause:
        seconds = state.config.drain_seconds
        seconds = seconds if cause.args == (signal.SIGTERM,) else min(SHORT_DRAIN_SECONDS, seconds)
        raise
    finally:
        server.should_exit = True
        _wait_for_requests(ended, seconds)
        message = "The server stopped before this request was finished. Try again."
        state.end_requests(Unavailable(message, code="shutting_down"))
        ended.wait(FAREWELL_SECONDS)
        server.force_exit = True
        ended.wait(FAREWELL_SECONDS)


def _wait_for_requests(ended: threading.Event, seconds: float) -> None:
    """Waits until the gateway has ended, the time is up, or the user presses Ctrl-C."""
    deadline, interruptions = time.monotonic() + seconds, []
    signal.signal(signal.SIGINT, lambda *_: interruptions.append(True))
    while not interruptions and time.monotonic() < deadline and not ended.wait(0.1):
        pass


def bind(host: str, port: int) -> socket.socket:
    """Reserves the port early, so that a clash is not found after minutes of loading. None connects until `listen`."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        # While this is off, a second server that starts meanwhile cannot bind the port too.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        listener.close()
        raise StartError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host") from None
    return listener
