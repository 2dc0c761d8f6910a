"""A model as a gateway holds it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ray.serve.handle import DeploymentHandle

from baton.config import ModelConfig
from baton.models.family import Family
from baton.models.sound.voices import Clip, read_voices
from baton.rpc.deployment import Deployment
from baton.stages.kind import Kind, StageClient, StageConfig
from baton.stages.kinds import kinds_of, names_of
from baton.tasks import gather

Client = TypeVar("Client", bound=StageClient)


@dataclass(frozen=True)
class DeployedModel:
    name: str
    all_names: list[str]  # with its adapters and aliases
    config: ModelConfig
    family: Family
    kinds: Mapping[str, Kind]  # by stage, as are the next two
    sections: Mapping[str, StageConfig]
    voices: Mapping[str, Clip]  # the user's own
    clients: Mapping[str, StageClient] = field(default_factory=dict)  # none while it is starting

    @classmethod
    def starting(cls, config: ModelConfig, family: Family) -> "DeployedModel":
        kinds = kinds_of(family)
        sections = {stage: kind.read_section(config) for stage, kind in kinds.items()}
        voices = read_voices(config.voices, family.speaker)
        return cls(config.served_name, names_of(config), config, family, kinds, sections, voices)

    async def connected(self, handles: Mapping[str, DeploymentHandle]) -> "DeployedModel":
        clients = {stage: kind.client(Deployment(stage, handles[stage])) for stage, kind in self.kinds.items()}
        await gather(client.connect() for client in clients.values())
        voices = {name: await _encoded(clip, clients.values()) for name, clip in self.voices.items()}
        return replace(self, clients=clients, voices=voices)

    @property
    def voice_names(self) -> list[str]:
        return [*(self.family.speaker.voices if self.family.speaker else ()), *self.voices]

    def has(self, client: type[StageClient]) -> bool:
        """Whether one of its stages answers this class of client."""
        return any(issubclass(kind.client, client) for kind in self.kinds.values())

    def client(self, wanted: type[Client]) -> Client:
        """Its client of this class. The model must have one, and must have started."""
        return next(client for client in self.clients.values() if isinstance(client, wanted))

    def count_replicas(self, stage: str) -> int:
        """How many replicas a stage should have now, with those that it has grown by."""
        section = self.sections[stage]
        if section.most_replicas == section.replicas:
            return section.replicas
        return max(section.replicas, self.clients[stage].deployment.count_working())


async def _encoded(clip: Clip, clients: Iterable[StageClient]) -> Clip:
    answers = await gather(client.encode_clip(clip.samples) for client in clients)
    return replace(clip, encoded=next(filter(None, answers), None))
