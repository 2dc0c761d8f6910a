"""Brings each model up at its own pace: check, download, deploy, and hand it to the gateway."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray.exceptions import RayActorError

from baton.cluster.applications import applications, connect, deploy, waits_for_room, withdraw, working_stages
from baton.cluster.deployed import DeployedModel
from baton.config import Config
from baton.errors import StartError, Unavailable
from baton.models.family import Family
from baton.models.registry import open_family
from baton.placement.plan import PlannedModel, Say, naming_failures
from baton.server.pipelines.catalog import Catalog
from baton.stages.inspection import inspect

POLL_SECONDS, PROGRESS_SECONDS, REMINDER_SECONDS = 0.25, 3, 60


class ModelRollout:
    def __init__(
        self, model: PlannedModel, config: Config, scratch: Path, say: Say, always_checks: bool = False
    ) -> None:
        """Starts to fetch the model. If it `always_checks`, even a checkpoint that is here is inspected first."""
        self.model, self._config, self._scratch, self._say = model, config, scratch, say
        self._always_checks = always_checks
        self._family: Future[Family] = Future()
        self._working: set[str] | None = None  # once it is deployed
        self._began = self._last_said = time.monotonic()
        threading.Thread(target=self._fetch, name="download", daemon=True).start()

    def wait_until_fetched(self) -> None:
        """Waits for the check and the download, and raises if either has failed."""
        self._family.result()

    def restart(self) -> None:
        """Has `advance` deploy the model again."""
        self._working, self._began = None, time.monotonic()

    def advance(self, known: Mapping[str, Any]) -> DeployedModel | None:
        """Takes the model's next step, without waiting. Returns the model once all its replicas work."""
        if not self._family.done():
            return None
        family, stages = self._family.result(), self.model.stages
        if self._working is None:
            real = [replace(one, spec=replace(one.spec, folder=family.checkpoint.folder)) for one in stages]
            deploy(real, self._config)
            self._working = set()
            return None  # `known` is from before
        for stage in sorted(working_stages(self.model.name, known) - self._working):
            self._working.add(stage)
            [spec] = [one.spec for one in stages if one.spec.stage == stage]
            count = spec.section.replicas
            details = f"{count} {'replicas' if count > 1 else 'replica'}, {spec.device}, {spec.number_type}"
            self._say(f"  {spec.model}: {stage} ready in {time.monotonic() - self._began:.0f} s ({details})")
        if waits_for_room(self.model.name, known) and time.monotonic() > self._last_said + REMINDER_SECONDS:
            self._last_said = time.monotonic()
            self._say(f"  {self.model.name}: waiting for room on the cluster")
        return connect(self.model.config, family) if len(self._working) == len(stages) else None

    def _fetch(self) -> None:
        """Inspects and downloads the checkpoint. One that is here already is inspected by each stage as it loads."""
        try:
            if (self.model.source.missing or self._always_checks) and self._config.check:
                self._say(
                    f"  {self.model.name}: checking it{' before the download' if self.model.source.missing else ''}"
                )
                if problems := inspect([stage.spec for stage in self.model.stages]).problems:
                    raise StartError(f"{problems[0]}. `baton check` tells more, and --no-check downloads it anyway")
            self._last_said = 0
            if self._config.address:  # each node gets the weights by itself
                checkpoint = self.model.source.outline_with_extras(self._scratch)
            else:
                checkpoint = self.model.source.download(self._report)
            self._family.set_result(open_family(checkpoint, self.model.config.options))
        except Exception as error:
            self._family.set_exception(error)

    def _report(self, done: int) -> None:
        total = sum(self.model.source.missing.values())
        if done == total or time.monotonic() > self._last_said + PROGRESS_SECONDS:
            self._last_said = time.monotonic()
            progress = f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB ({done / total:.0%})"
            self._say(f"  {self.model.name}: downloaded {progress}")


def roll_out(
    rollouts: Sequence[ModelRollout],
    catalog: Catalog,
    say: Say,
    on_ready: Callable[[str], None],
    pause: Callable[[float], None],
) -> None:
    """Advances all the models until each one works, or has been left out. `pause` waits, and may raise."""
    pending = list(rollouts)
    while pending:
        with suppress(RayActorError, Unavailable):  # Serve's controller or a new replica has died, and will be back
            _advance_all(pending, catalog, say, on_ready)
        pause(POLL_SECONDS if pending else 0)
    if not catalog.models:
        raise StartError("No model could be started")


def _advance_all(pending: list[ModelRollout], catalog: Catalog, say: Say, on_ready: Callable[[str], None]) -> None:
    """Takes each model's next step, and removes from `pending` those that work or have been left out."""
    known = applications()
    for rollout in list(pending):
        with naming_failures(rollout.model.config, say):
            if deployed := rollout.advance(known):
                pending.remove(rollout)
                catalog.update(deployed)
                on_ready(deployed.name)
            continue
        pending.remove(rollout)
        catalog.remove(rollout.model.name)
        withdraw(rollout.model.name)
