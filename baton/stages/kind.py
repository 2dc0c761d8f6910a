"""What a row of the table of stage kinds holds. Like all that a row refers to, it imports no torch, vLLM or Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from baton.config import ModelConfig, Seconds, Section
from baton.errors import StartError
from baton.models.family import Family
from baton.models.speech import Encoded
from baton.stages.memory import Memory
from baton.validation import first_mistake

if TYPE_CHECKING:
    from baton.rpc.deployment import Deployment


class StageConfig(Section):
    """The keys that every stage's section has. A kind adds its own in a subclass."""

    replicas: PositiveInt = Field(default=1, description="the fewest, if there is a `max_replicas`")
    max_replicas: PositiveInt | None = None
    target_load: PositiveInt = Field(default=32, description="calls for each replica, running or queued")
    grow_seconds: Seconds = Field(default=30, description="that the load must stay above its target")
    shrink_seconds: Seconds = Field(default=600, description="that fewer replicas must have been enough")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="by default, the server's")
    gpus: list[NonNegativeInt] = Field(default=[], description="those it may use, counted among the visible ones")

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    def count_workers(self) -> int:
        """How many processes compute for one replica. Each takes a GPU."""
        return 1

    def model_names(self) -> list[str]:
        """Further names under which clients can ask for the model."""
        return []

    def computing_options(self) -> Mapping[str, Any]:
        """The settings that may change the weights or the results. Replicas that differ in them never meet."""
        return {}

    def obstacle_to_sharing(self) -> str | None:
        """What in these settings keeps the stage from sharing its weights, if anything does."""
        return None

    def check(self, family: Family, is_used: bool) -> None:
        """Raises `StartError` if the model cannot honour these settings. If not `is_used`, it has no such stage."""

    @model_validator(mode="after")
    def _range_is_ordered(self) -> "StageConfig":
        if self.most_replicas < self.replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, which is less than the {self.replicas} replicas")
        return self


class StageClient:
    """The base of each kind's client, which has a typed method for each one that its replicas answer."""

    def __init__(self, deployment: "Deployment") -> None:
        self.deployment = deployment

    async def connect(self) -> None:
        """Called by a gateway before it offers the model, to ask what only a running replica knows."""

    async def encode_clip(self, samples: np.ndarray) -> Encoded | None:
        """Encodes a clip whose voice is to be cloned, if this is the stage that does so."""
        return None


@dataclass(frozen=True, kw_only=True)
class Kind:
    attribute: str  # of `Family`; a family that sets it has this stage
    stage: str  # its name in the configuration, the status and the metrics; two kinds may have the same
    replica: str  # the "module:class" of its `Stage`
    client: type[StageClient]  # by which a pipeline finds the stage
    queue_unit: str  # the key of a model's `queue` that limits the work which waits for it
    section: type[StageConfig] = StageConfig
    memory: type[Memory] = Memory
    metrics: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # name and help, by the replica's counter
    inspector: str | None = None  # a "module:function" from a spec to its tensors' problems, for `baton check`

    calls: tuple["Kind", ...] = ()
    engine_options: Mapping[str, Any] = field(default_factory=dict)  # that it requires of an engine that it calls
    receives_tensors: bool = False  # over NIXL, from the stages that it calls
    routes_by_key: bool = False  # calls with the same key go to one replica, and a caller learns where its calls went

    runs_on_gpu: bool = True
    dtype: str | None = None  # if it takes only one number type; then it is never quantised
    uses_all_cores: bool = False  # on a CPU, however small the model
    keeps_its_threads: bool = False  # whatever else runs, so its replicas divide the cores among them

    def read_section(self, model: ModelConfig) -> StageConfig:
        """This stage's section of a model's configuration, checked and with its defaults."""
        try:
            return self.section.model_validate(model.stages.get(self.stage, {}))
        except ValidationError as error:
            key, reason = first_mistake(error, self.section)
            raise StartError(f"stages.{self.stage}.{key}".rstrip(".") + f": {reason}") from None
