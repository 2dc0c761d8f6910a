"""Baton's own log lines, as text or JSON, each with its request's id.

Ray puts a worker's output in files, where neither a terminal nor `kubectl logs` shows it. So a replica hands its lines
to the command that started its node, if that was one of ours.
"""

import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from baton.config import LogsConfig
from baton.telemetry.collector import Collector
from baton.telemetry.traces import current_trace, start_tracing

RELAY = "BATON_LOG_RELAY"
LONGEST_LINE, SEND_SECONDS = 1 << 16, 0.1


def start_telemetry(config: LogsConfig, collector: Collector | None, **origin: str) -> None:
    """Starts this process's logs and traces. Each line has the fields of `origin`, and of its record's `details`."""
    start_tracing(collector, f"baton-{origin['stage']}")
    handler = _Handler()
    handler.setFormatter(_Formatter(config.format == "json", origin))
    logger = logging.getLogger("baton")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(config.level.upper())


@contextmanager
def relaying_logs(folder: str) -> Iterator[None]:
    """Prints the lines of all processes that are started inside this block."""

    def relay() -> None:
        while line := inbox.recv(LONGEST_LINE):
            _print(line.decode(errors="replace"))

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        os.environ[RELAY] = str(Path(folder, "logs"))
        inbox.bind(os.environ[RELAY])
        thread = threading.Thread(target=relay, name="logs", daemon=True)
        thread.start()
        try:
            yield
        finally:
            del os.environ[RELAY]
            inbox.shutdown(socket.SHUT_RD)
            thread.join(1)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(SEND_SECONDS)

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if RELAY in os.environ and len(data := line.encode(errors="replace")) <= LONGEST_LINE:
            with suppress(OSError):
                self._socket.sendto(data, os.environ[RELAY])
                return
        _print(line)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, origin: Mapping[str, str]) -> None:
        super().__init__()
        self._as_json, self._origin = as_json, origin

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        trace = current_trace()
        trace_id = trace.parent.get("traceparent", "-").split("-")[1]
        given = {**self._origin, "request_id": trace.request_id, "trace_id": trace_id, **getattr(record, "details", {})}
        fields = {name: value for name, value in given.items() if value not in ("", None)}
        cause = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
            return json.dumps(head | fields | cause)
        pairs = " ".join(f"{name}={value}" for name, value in fields.items())
        return "\n".join([f"{time} {record.levelname} {record.getMessage()} ({pairs})", *cause.values()])


def _print(line: str) -> None:
    with suppress(OSError):  # whoever was reading has gone
        sys.stderr.write(f"{line}\n")
