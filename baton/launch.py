"""What `baton serve` does: claim the port, read the checkpoints, start the stages, answer, and leave nothing behind."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import uvicorn

from baton.config import Config
from baton.errors import StartError
from baton.models.family import Family
from baton.models.registry import open_model
from baton.stages.cluster import prepare_environment, ray_cluster
from baton.stages.placement import Placement
from baton.stages.processes import owning_descendants

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DRAIN_SECONDS = 5

Say = Callable[[str], None]


class Stopped(KeyboardInterrupt):
    """A signal asked the server to stop."""


def launch(config: Config, say: Say) -> None:
    """Returns after a signal to stop, with every process that it started gone."""
    prepare_environment(config.address)
    _configure_logs(config.verbose)
    with suppress(Stopped), closing(_bind(config.host, config.port)) as listener, owning_descendants():
        _on_stop_signals(_stop)
        families = [open_model(model.source, model.revision) for model in config.models]
        say(f"Starting {', '.join(model.served_name for model in config.models)}")
        with ExitStack() as running:
            try:
                running.enter_context(ray_cluster(config.address, config.verbose))
            except SystemExit:  # how the handler of SIGTERM that Ray installs ends its start
                _stop()
            running.callback(_on_stop_signals, signal.SIG_IGN)
            _on_stop_signals(_stop)
            _serve(config, families, listener, say)


def _serve(config: Config, families: Sequence[Family], listener: socket.socket, say: Say) -> None:
    # These import Ray, which must come after `prepare_environment`.
    from baton.server.app import build_app
    from baton.stages.deploy import deploy, withdraw

    _configure_logs(config.verbose)
    began = time.monotonic()

    def report(placement: Placement) -> None:
        spec, count = placement.spec, f"{placement.replicas} replica{'s' * (placement.replicas > 1)}"
        seconds = time.monotonic() - began
        say(f"  {spec.model}: {spec.stage} ready in {seconds:.0f} s ({count}, {spec.device}, {spec.dtype})")

    try:
        app = build_app(deploy(config, families, report), config)
        options: dict[str, Any] = {"log_level": "info"} if config.verbose else {"log_config": None, "access_log": False}
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", timeout_graceful_shutdown=DRAIN_SECONDS, **options))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(2048)
        host = f"[{config.host}]" if ":" in config.host else config.host
        say(f"Ready at http://{host}:{listener.getsockname()[1]}")
        server.run([listener])
    finally:
        if config.address:
            withdraw(config)


def _bind(host: str, port: int) -> socket.socket:
    """First of all, so that a taken port is not found after minutes of loading. Nothing connects until `listen`."""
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


def _stop(*_: Any) -> None:
    _on_stop_signals(signal.SIG_IGN)  # a second Ctrl-C must not interrupt the clean-up
    raise Stopped


def _on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, handler)


def _configure_logs(verbose: bool) -> None:
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format="%(levelname)s %(name)s: %(message)s")
    if not verbose:
        logging.captureWarnings(True)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        for library in ("ray", "ray.serve", "huggingface_hub", "uvicorn"):
            logging.getLogger(library).disabled = True
            logging.getLogger(library).setLevel(logging.CRITICAL)
