"""What `baton serve` does: claim the port, read the checkpoints, start the stages, answer, and leave nothing behind."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn

from baton.config import Config
from baton.errors import StartError
from baton.launch.janitor import LOOK_SECONDS, janitor
from baton.launch.plan import Planned, Say, find_models, with_budgets, with_seats
from baton.models.hub import drop_partial_downloads
from baton.stages.cluster import prepare_environment, ray_cluster, scratch_folder
from baton.stages.machine import Machine
from baton.stages.processes import kill_stopped, owning_descendants, reap_orphans
from baton.stages.pulse import FROZEN_SECONDS
from baton.stages.seating import NoRoom

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
HASTY_SECONDS = 5  # for running requests, after Ctrl-C


class Stopped(KeyboardInterrupt):
    """A signal asked the server to stop."""


def launch(config: Config, say: Say) -> None:
    """Returns after a signal to stop, with every process that it started gone."""
    prepare_environment(config.address)
    _configure_logs(config.verbose)
    with suppress(Stopped), closing(_bind(config.host, config.port)) as listener, owning_descendants():
        _on_stop_signals(_stop)
        with ExitStack() as running:
            running.callback(drop_partial_downloads)
            folder = running.enter_context(scratch_folder())
            running.enter_context(janitor(folder))
            models = find_models(config, Path(folder, "outlines"), say)
            if not config.address:
                models = _placed(models, config, Machine.here(), say)
            say(f"Starting {', '.join(model.name for model in models)}")
            if not (config.keys or ip_address(listener.getsockname()[0]).is_loopback):
                say(f"  Warning: anyone who can reach {config.host} may use this server. Set --api-key")
            try:
                running.enter_context(ray_cluster(config.address, config.verbose, folder))
            except SystemExit:  # how the handler of SIGTERM that Ray installs ends its start
                _stop()
            running.callback(_on_stop_signals, signal.SIG_IGN)
            _on_stop_signals(_stop)
            _serve(config, models, listener, say)


def _placed(models: Sequence[Planned], config: Config, machine: Machine, say: Say) -> list[Planned]:
    models = with_budgets(models, config, machine)
    try:
        return with_seats(models, machine)
    except NoRoom as error:
        if config.check:
            raise StartError(
                f"{error}. These are estimates: `baton check` shows them, and --no-check tries anyway"
            ) from None
        say(f"  {error}. Trying anyway.")
        return with_seats(models, machine, by_force=True)


def _serve(config: Config, models: Sequence[Planned], listener: socket.socket, say: Say) -> None:
    # These import Ray, which must come after `prepare_environment`.
    from baton.launch.greeting import commands
    from baton.launch.rollout import Arrival, roll_out
    from baton.server.app import build_app
    from baton.server.catalog import Catalog
    from baton.stages.deploy import DeployedModel, cluster_machine, start_serve, withdraw

    _configure_logs(config.verbose)
    models = _placed(models, config, cluster_machine(), say) if config.address else models
    arrivals = [Arrival(model, config, say) for model in models]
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
            _tend_processes(until=gateway)
            raise StartError("The gateway has stopped. --verbose would show why")
    finally:
        for model in models if config.address else ():
            withdraw(model.name)


def _tend_processes(until: threading.Event) -> None:
    """Nothing else notices a replacement that freezes before it has started."""
    stopped: dict[Any, int] = {}
    while not until.wait(LOOK_SECONDS):
        stopped = kill_stopped(("ray::ServeReplica", "VLLM::"), stopped, most=FROZEN_SECONDS // LOOK_SECONDS + 1)
        reap_orphans()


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
    except Stopped as stop:
        seconds = config.drain_seconds if stop.args == (signal.SIGTERM,) else min(HASTY_SECONDS, config.drain_seconds)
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


def _stop(number: int = 0, *_: Any) -> None:
    _on_stop_signals(signal.SIG_IGN)  # a second Ctrl-C must not interrupt the clean-up
    raise Stopped(number)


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
