"""What `baton serve` does: claim the port, read the checkpoints, start the stages, answer, and leave nothing behind."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path

from baton.cluster.start import prepare_environment, ray_cluster
from baton.cluster.watch import ClusterWatch
from baton.config import GATEWAY, Config
from baton.errors import ClusterLost, StartError
from baton.folders import scratch_folder
from baton.launch.janitor import janitor
from baton.launch.keys import new_key, with_a_key
from baton.launch.lifetime import Stopped, on_reload_signal, on_stop_signals, stop, tend_processes
from baton.launch.listener import bind, serving
from baton.launch.models import check_host, find_models
from baton.models.hub.source import drop_partial_downloads
from baton.placement.machine import Machine
from baton.placement.plan import PlannedModel, Say, on_cluster, on_machine
from baton.processes import owning_descendants
from baton.telemetry.collector import find_collector
from baton.telemetry.logs import relaying_logs, start_telemetry
from baton.telemetry.traces import flush_traces

Reread = Callable[[], Config]
"""Reads the configuration as it is now."""


def launch(config: Config, say: Say, reread: Reread | None = None) -> None:
    """Serves until a signal stops it, and ends every process that it started. With `reread`, SIGHUP reloads."""
    prepare_environment(config.address)
    start_telemetry(config.logs, find_collector(config.traces), stage=GATEWAY)
    _configure_logs(config.verbose)
    with suppress(Stopped), closing(bind(config.host, config.port)) as listener, owning_descendants():
        on_stop_signals(stop)
        with ExitStack() as running:
            running.callback(drop_partial_downloads)
            running.callback(flush_traces)
            folder = running.enter_context(scratch_folder())
            running.enter_context(janitor(folder))
            models = find_models(config, Path(folder, "outlines"), say)
            machine = None if config.address else Machine.here()
            if machine:
                models = on_machine(models, config, machine, say)
                if config.check:
                    check_host(models)
                running.enter_context(relaying_logs(folder))
            say(f"Starting {', '.join(model.name for model in models)}")
            keyed = partial(with_a_key, host=listener.getsockname()[0], spare_key=new_key(), say=cache(say))
            keyed(config)  # so that a key of its own is told early, and once
            try:
                running.enter_context(ray_cluster(config.address, config.verbose, folder))
            except SystemExit:  # how the handler of SIGTERM that Ray installs ends its start
                stop()
            running.callback(on_stop_signals, signal.SIG_IGN)
            on_stop_signals(stop)
            _serve(config, keyed, models, machine, listener, Path(folder, "extras"), say, reread)


def _serve(
    config: Config,
    keyed: Callable[[Config], Config],
    models: Sequence[PlannedModel],
    machine: Machine | None,
    listener: socket.socket,
    scratch: Path,
    say: Say,
    reread: Reread | None,
) -> None:
    # These import Ray, which must come after `prepare_environment`.
    from baton.cluster.applications import cluster_machine, start_serve
    from baton.cluster.deployed import DeployedModel
    from baton.launch.fleet import Fleet
    from baton.launch.greeting import commands
    from baton.server.app import build_app
    from baton.server.pipelines.catalog import Catalog

    _configure_logs(config.verbose)
    models = on_cluster(models, config, cluster_machine, say) if config.address else models
    catalog = Catalog([DeployedModel.starting(model.config, model.family) for model in models])
    app = build_app(catalog, keyed(config))
    fleet = Fleet(config, catalog, app.state.gateway, keyed, machine, scratch, say)
    host = f"[{config.host}]" if ":" in config.host else config.host
    url = f"http://{host}:{listener.getsockname()[1]}"

    def greet(name: str) -> None:
        for line in commands(catalog, name, url, has_key=bool(keyed(config).keys)):
            say(line)

    if reread:
        on_reload_signal(fleet.ask_for_reload)
    start_serve(config.verbose)
    try:
        with closing(ClusterWatch()) as cluster, serving(app, listener) as gateway:
            say(f"  The playground is on {url}/ and each model answers as soon as it is ready")
            fleet.start(models, greet, url, reread or (lambda: config))
            for _ in tend_processes(until=gateway):
                cluster.check()
                fleet.check()
            raise StartError("The gateway has stopped. --verbose would show why")
    finally:
        if not isinstance(sys.exception(), ClusterLost):
            fleet.close()


def _configure_logs(verbose: bool) -> None:
    """Sets how much the libraries log."""
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format="%(levelname)s %(name)s: %(message)s")
    if not verbose:
        logging.captureWarnings(True)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        for library in ("ray", "ray.serve", "huggingface_hub", "uvicorn"):
            logging.getLogger(library).disabled = True
            logging.getLogger(library).setLevel(logging.CRITICAL)
