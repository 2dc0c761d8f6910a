"""A model as a gateway holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ray.serve.handle import DeploymentHandle

from baton.config import ModelConfig
from baton.models.family import Family
from baton.rpc.deployment import StageClient
from baton.stages.messages import EngineFacts


@dataclass(frozen=True)
class DeployedModel:
    name: str
    config: ModelConfig
    family: Family
    stages: Mapping[str, StageClient] = field(default_factory=dict)  # none while it is starting
    engine: EngineFacts = field(default_factory=EngineFacts)

    @property
    def replicas(self) -> dict[str, int]:
        """The fewest."""
        return {stage: self.config.stages.of(stage).replicas for stage in self.family.stages}

    def size_of(self, stage: str) -> int:
        """Its replicas, with those that it has grown by."""
        own = self.config.stages.of(stage)
        return max(own.replicas, self.stages[stage].count_working() if own.most_replicas > own.replicas else 0)

    async def connected(self, handles: Mapping[str, DeploymentHandle]) -> "DeployedModel":
        stages = {stage: StageClient(stage, handle) for stage, handle in handles.items()}
        return replace(self, stages=stages, engine=await stages["ar"].call("facts") if "ar" in stages else self.engine)
