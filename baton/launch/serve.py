"""What `baton serve` does: claim the port, read the checkpoints, start the stages, answer, and leave nothing behind."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn

from baton.config import GATEWAY, Config
from baton.errors import StartError
from baton.launch.janitor import janitor
from baton.launch.lifetime import Stopped, on_stop_signals, stop, tend_processes
from baton.launch.plan import Planned, Say, find_models, on_cluster, on_machine
from baton.models.hub import drop_partial_downloads
from baton.stages.cluster import prepare_environment, ray_cluster, scratch_folder
from baton.stages.machine import Machine
from baton.stages.processes import owning_descendants
from baton.telemetry.logs import relaying_logs, start_logs
from baton.telemetry.traces import flush_traces, start_tracing

HASTY_SECONDS = 5  # for running requests, after Ctrl-C


def launch(config: Config, say: Say, watch: Callable[[], None] = lambda: None) -> None:
    """Returns after a signal to stop, with every process that it started gone. `watch` may raise, to end it."""
    prepare_environment(config.address)
    start_logs(config.logs, stage=GATEWAY)
    start_tracing(config.traces.endpoint, f"baton-{GATEWAY}")
    _configure_logs(config.verbose)
    with suppress(Stopped), closing(_bind(config.host, config.port)) as listener, owning_descendants():
        on_stop_signals(stop)
        with ExitStack() as running:
            running.callback(drop_partial_downloads)
            running.callback(flush_traces)
            folder = running.enter_context(scratch_folder())
            running.enter_context(janitor(folder))
            models = find_models(config, Path(folder, "outlines"), say)
            if not config.address:
                models = on_machine(models, config, Machine.here(), say)
                running.enter_context(relaying_logs(folder))
            say(f"Starting {', '.join(model.name for model in models)}")
            if not (config.keys or ip_address(listener.getsockname()[0]).is_loopback):
                say(f"  Warning: anyone who can reach {config.host} may use this server. Set --api-key")
            try:
                running.enter_context(ray_cluster(config.address, config.verbose, folder))
            except SystemExit:  # how the handler of SIGTERM that Ray installs ends its start
                stop()
            running.callback(on_stop_signals, signal.SIG_IGN)
            on_stop_signals(stop)
            _serve(config, models, listener, Path(folder, "extras"), say, watch)


def _serve(
    config: Config,
    models: Sequence[Planned],
    listener: socket.socket,
    scratch: Path,
    say: Say,
    watch: Callable[[], None],
) -> None:
    # These import Ray, which must come after `prepare_environment`.
    from baton.launch.greeting import commands
    from baton.launch.rollout import Arrival, roll_out
    from baton.server.app import build_app
    from baton.server.catalog import Catalog
    from baton.stages.deploy import DeployedModel, cluster_machine, start_serve, withdraw

    _configure_logs(config.verbose)
    models = on_cluster(models, config, cluster_machine, say) if config.address else models
    arrivals = [Arrival(model, config, scratch / str(index), say) for index, model in enumerate(models)]
    catalog = Catalog([DeployedModel(model.name, model.config, model.family) for model in models])
    host = f"[{config.host}]" if ":" in config.host else config.host
    url = f"http://{host}:{listener.getsockname()[1]}"

    def greet(name: str) -> None:
        for line in commands(catalog, name, url, has_key=bool(config.keys)):
            say(line)

    start_serve(config.verbose)
    try:
        with _gateway(build_app(catalog, config), listener, config) as gateway:
            say(f"  The playground is on {url}/ and each model answers as soon as it is ready")
            roll_out(arrivals, catalog, say, greet)
            say(f"Ready at {url}")
            for _ in tend_processes(until=gateway):
                watch()
            raise StartError("The gateway has stopped. --verbose would show why")
    finally:
        for model in models if config.address else ():
            withdraw(model.name)


@contextmanager
def _gateway(app: Any, listener: socket.socket, config: Config) -> Iterator[threading.Event]:
    """Answers from a thread, so that this one keeps the signals. The event is set when it has ended."""
    options: dict[str, Any] = {"log_level": "info"} if config.verbose else {"log_config": None, "access_log": False}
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
        seconds = (
            config.drain_seconds if stopped.args == (signal.SIGTERM,) else min(HASTY_SECONDS, config.drain_seconds)
        )
        server.config.timeout_graceful_shutdown = seconds  # type: ignore[assignment]
        raise
    finally:
        server.should_exit = True
        signal.signal(signal.SIGINT, lambda *_: setattr(server, "force_exit", True))
        ended.wait(config.drain_seconds + HASTY_SECONDS)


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


def _configure_logs(verbose: bool) -> None:
    """Those of the libraries."""
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format="%(levelname)s %(name)s: %(message)s")
    if not verbose:
        logging.captureWarnings(True)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        for library in ("ray", "ray.serve", "huggingface_hub", "uvicorn"):
            logging.getLogger(library).disabled = True
            logging.getLogger(library).setLevel(logging.CRITICAL)
