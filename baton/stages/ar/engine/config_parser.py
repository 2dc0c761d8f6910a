"""Lets a family describe its checkpoint to vLLM, when the checkpoint's own files do not."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from baton.models.checkpoint import Checkpoint
from baton.models.registry import open_family

CONFIG_FORMAT = "baton"


class FamilyConfigParser(ConfigParserBase):
    def parse(self, model: str | Path, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        """Returns the family's `engine_config`. The family has only its default `options` here."""
        config = open_family(Checkpoint(Path(model))).engine_config() or {}
        return config, AutoConfig.for_model(**config)
