"""The models of one `baton serve`: it starts them, keeps them deployed, and changes them with the configuration."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ray.exceptions import RayError

from baton.cluster.applications import applications, claim, cluster_machine, is_given_up, waits_for_room, withdraw
from baton.cluster.deployed import DeployedModel
from baton.config import Config
from baton.errors import StartError
from baton.launch.models import check_host, find_models
from baton.launch.reloading import check_change, has_same_replicas, with_gateway_settings
from baton.launch.rollout import ModelRollout, roll_out
from baton.placement.assignment import room_left
from baton.placement.machine import Machine
from baton.placement.plan import PlannedModel, Say, naming_failures, on_cluster, on_machine
from baton.server.pipelines.catalog import Catalog
from baton.server.state import GatewayState
from baton.stages.kinds import names_of

logger = logging.getLogger(__name__)

POLL_SECONDS, TEND_SECONDS, CLOSE_SECONDS = 0.25, 15, 5

Rollouts = Mapping[str, ModelRollout]  # by the model's name, in the configuration's order


class _Closed(Exception):
    """The server is stopping."""


class Fleet:
    """Works in a thread of its own, since any call to Ray may hang, and the main thread must see why."""

    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        gateway: GatewayState,
        keyed: Callable[[Config], Config],
        machine: Machine | None,
        scratch: Path,
        say: Say,
    ) -> None:
        """`keyed` adds the server's own key if it needs one. `machine` is as before the start, or None on a cluster."""
        self._config, self._catalog, self._gateway, self._keyed = config, catalog, gateway, keyed
        self._machine, self._scratch, self._say = machine, scratch, say
        self._rollouts: Rollouts = {}
        self._claims: dict[str, object] = {}  # to the models' names, on a cluster that others may use
        self._is_closed, self._wants_reload = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def start(
        self, models: Sequence[PlannedModel], greet: Callable[[str], None], url: str, reread: Callable[[], Config]
    ) -> None:
        self._claim([model.name for model in models])
        self._rollouts = {
            model.name: ModelRollout(model, self._config, self._new_folder(), self._say) for model in models
        }

        def run() -> None:
            try:
                self._roll_out(list(self._rollouts.values()), greet, self._pause)
                self._say(f"Ready at {url}")
                self._tend(reread)
            except Exception as error:
                self._failure = error

        self._thread = threading.Thread(target=run, name="fleet", daemon=True)
        self._thread.start()

    def ask_for_reload(self) -> None:
        self._wants_reload = True

    def check(self) -> None:
        """Raises if the server has nothing more to wait for."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Stops all changes. On a cluster that outlives this server, it takes the models away."""
        self._is_closed.set()
        if self._thread:
            self._thread.join(CLOSE_SECONDS)
        for name in list(self._claims):
            withdraw(name)

    def _tend(self, reread: Callable[[], Config]) -> None:
        tended_at = time.monotonic()
        while True:
            self._pause(POLL_SECONDS)
            if self._wants_reload:
                self._wants_reload = False
                self._reload(reread)
            elif time.monotonic() > tended_at + TEND_SECONDS:
                with suppress(RayError):  # Serve's controller is away
                    self._revive()
                tended_at = time.monotonic()

    def _revive(self) -> None:
        """Deploys anew each model that Serve has given up on."""
        known = applications()
        for name, rollout in self._rollouts.items():
            if is_given_up(name, known):
                logger.error("Ray Serve has given up on %s, so it is deployed again", name)
                rollout.restart()
                rollout.advance(known)

    def _reload(self, reread: Callable[[], Config]) -> None:
        """Reads the configuration again. Nothing changes until all its models are known to load and fit."""
        self._say("Reading the configuration again")
        before = self._config, self._rollouts
        try:
            check_change(self._config, config := reread())
            rollouts = self._prepare(config)
        except Exception as error:  # whatever is wrong with the new models, the old ones go on
            self._claims = {name: one for name, one in self._claims.items() if name in self._rollouts}
            return self._say(f"The configuration is unchanged: {error}")
        try:
            self._switch(config, rollouts)
        except _Closed:
            raise
        except Exception as error:
            self._say(f"  Going back: {error}")
            self._switch(*before, is_going_back=True)
            return self._say(f"The configuration is unchanged: {error}")
        self._say(f"The new configuration applies, with {', '.join(self._rollouts)}")

    def _prepare(self, config: Config) -> Rollouts:
        """The rollouts of a new configuration: the running ones that stay, and new ones that are ready to deploy."""
        old = {model.served_name: model for model in self._config.models if model.served_name in self._rollouts}
        rollouts = {
            name: self._rollouts[name]
            for model in config.models
            if (name := model.served_name) in old and has_same_replicas(old[name], model)
        }
        coming = [
            model.model_copy(update={"optional": False}) if model.served_name in old else model  # it works, so far
            for model in config.models
            if model.served_name not in rollouts
        ]
        found = find_models(config.model_copy(update={"models": coming}), self._new_folder(), self._say)
        for model in self._plan(found, [rollout.model for rollout in rollouts.values()], config):
            with naming_failures(model.config, self._say):
                rollout = ModelRollout(model, config, self._new_folder(), self._say, always_checks=True)
                rollout.wait_until_fetched()
                rollouts[model.name] = rollout
        if not rollouts:
            raise StartError("None of its models could be started")
        self._claim(list(rollouts))
        return {
            model.served_name: rollouts[model.served_name] for model in config.models if model.served_name in rollouts
        }

    def _plan(self, coming: list[PlannedModel], staying: list[PlannedModel], config: Config) -> list[PlannedModel]:
        if not coming:
            return []
        if not self._machine:
            return on_cluster([*staying, *coming], config, cluster_machine, self._say)[len(staying) :]
        left = room_left(self._machine, [stage for model in staying for stage in model.stages])
        planned = on_machine(coming, config, left, self._say)
        if config.check:
            check_host(planned)
        return planned

    def _switch(self, config: Config, rollouts: Rollouts, is_going_back: bool = False) -> None:
        """Stops the models that go or change, once their requests have ended, and then starts the new ones.

        If it `is_going_back`, a model that cannot start is left out, so that the others go on.
        """
        going = [name for name, rollout in self._rollouts.items() if rollouts.get(name) is not rollout]
        coming = [rollout for name, rollout in rollouts.items() if self._rollouts.get(name) is not rollout]
        settings, offered = {model.served_name: model for model in config.models}, []
        for model in self._catalog.models:
            if model.name in going and model.name in rollouts:
                planned = rollouts[model.name].model
                offered.append(DeployedModel.starting(planned.config, planned.family))
            elif model.name in rollouts:
                changed = with_gateway_settings(model.config, settings[model.name])
                offered.append(replace(model, config=changed, all_names=names_of(changed)))
        self._catalog.rearrange(list(rollouts), offered)
        self._gateway.reconfigure(self._keyed(config))
        self._config, self._rollouts = config, rollouts
        deadline = time.monotonic() + config.drain_seconds
        while any(map(self._gateway.commons.has_requests, going)) and time.monotonic() < deadline:
            self._pause(POLL_SECONDS)
        for name in going:
            withdraw(name)
        for rollout in coming:
            changed = with_gateway_settings(rollout.model.config, settings[rollout.model.name])
            is_optional = is_going_back or (changed.optional and rollout.model.name not in going)
            rollout.model = replace(rollout.model, config=changed.model_copy(update={"optional": is_optional}))
            rollout.restart()
        self._roll_out(coming, lambda name: None, self._pause if is_going_back else self._pause_unless_overtaken)

    def _pause_unless_overtaken(self, seconds: float) -> None:
        """Gives a reload up for the next one, if it waits for room that the cluster may never have."""
        self._pause(seconds)
        if self._wants_reload and any(waits_for_room(name, applications()) for name in self._rollouts):
            raise StartError("The cluster has no room for it yet, and a newer one has come")

    def _roll_out(
        self, rollouts: Sequence[ModelRollout], on_ready: Callable[[str], None], pause: Callable[[float], None]
    ) -> None:
        roll_out(rollouts, self._catalog, self._say, on_ready, pause)
        served = {model.name for model in self._catalog.models}
        self._rollouts = {name: rollout for name, rollout in self._rollouts.items() if name in served}
        self._claims = {name: one for name, one in self._claims.items() if name in served}

    def _claim(self, names: Sequence[str]) -> None:
        if self._config.address:
            self._claims |= {name: claim(name) for name in names if name not in self._claims}

    def _new_folder(self) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _pause(self, seconds: float) -> None:
        if self._is_closed.wait(seconds):
            raise _Closed
