"""The port of `baton serve`, and the gateway that answers on it."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from baton.config import Config
from baton.errors import StartError
from baton.launch.lifetime import Stopped

INTERRUPT_DRAIN_SECONDS = 5  # for running requests, after Ctrl-C
IDLE_SECONDS = 120  # of a connection between requests; clients' pools keep one for up to 90


@contextmanager
def serving(app: Any, listener: socket.socket, config: Config) -> Iterator[threading.Event]:
    """Serves `app` from another thread, so that this one keeps the signals. The event is set when serving ends."""
    options: dict[str, Any] = {"log_level": "info"} if config.verbose else {"log_config": None, "access_log": False}
    # uvicorn's other parser loses the body of a request that offers an upgrade to HTTP/2, as Java's client does.
    options |= {"http": "h11", "timeout_keep_alive": IDLE_SECONDS}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", timeout_graceful_shutdown=0, **options))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(2048)
    ended = threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()

    threading.Thread(target=run, name="gateway", daemon=True).start()
    try:
        yield ended
    except Stopped as stopped:
        is_sigterm = stopped.args == (signal.SIGTERM,)
        seconds = config.drain_seconds if is_sigterm else min(INTERRUPT_DRAIN_SECONDS, config.drain_seconds)
        server.config.timeout_graceful_shutdown = seconds  # type: ignore[assignment]
        raise
    finally:
        server.should_exit = True
        signal.signal(signal.SIGINT, lambda *_: setattr(server, "force_exit", True))
        ended.wait(config.drain_seconds + INTERRUPT_DRAIN_SECONDS)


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
