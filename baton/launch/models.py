"""Finds the configured models, and checks that this machine can fetch and start them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from baton.config import Config
from baton.models.hub.source import check_disk
from baton.models.registry import locate_model, open_family
from baton.models.sound.voices import read_voices
from baton.placement.plan import PlannedModel, Say, naming_failures
from baton.stages.runtime.gpus import check_gpu_tools

logger = logging.getLogger(__name__)


def find_models(config: Config, scratch: Path, say: Say | None) -> list[PlannedModel]:
    """Opens the family of each model, without its weights. `scratch` must last as long as the plans."""
    found = []
    for index, model in enumerate(config.models):
        with naming_failures(model, say):
            source = locate_model(model.source, model.revision)
            if source.is_unconfirmed:
                logger.error(
                    "The model hub does not answer, so %s is taken from the cache, at %s", model.source, source.commit
                )
            family = open_family(source.outline(scratch / str(index)), model.options)
            read_voices(model.voices, family.speaker)  # so that a wrong clip stops the start before any download
            found.append(PlannedModel(model, source, family))
    return found


def check_host(models: Sequence[PlannedModel]) -> None:
    """Raises if this machine lacks the disk or GPU tools that the models need. An optional one finds out by itself."""
    required = [model for model in models if not model.config.optional]
    check_disk([model.source for model in required])
    if any(stage.spec.device == "cuda" for model in required for stage in model.stages):
        check_gpu_tools()
