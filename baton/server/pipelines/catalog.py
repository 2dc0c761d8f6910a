"""Which served model a request is for."""

import re
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from baton.cluster.deployed import DeployedModel
from baton.errors import BadRequest, NotFound, Unavailable
from baton.stages.ar.client import ArClient, EngineFacts
from baton.stages.diffusion.client import DiffusionClient

OPENAI_NAME = re.compile(
    r"dall-e-\d|whisper-1|(tts-1|text-embedding-|chatgpt-).*|gpt-(\d|image-|audio|realtime|transcribe|live-).*|o\d(-.*)?"
)


@dataclass(frozen=True)
class Task:
    verb: str
    is_possible: Callable[[DeployedModel], bool]


CHAT = Task("chat", lambda model: _engine_can(model, "chat"))
READ_MEDIA = Task(
    "read images or other media", lambda model: _engine_can(model, "chat") and engine_facts(model).reads_media
)
DRAW = Task("draw", lambda model: model.has(DiffusionClient))
EDIT = Task("edit images", lambda model: model.family.edits)
SPEAK = Task("speak", lambda model: model.family.speaker is not None)
TRANSCRIBE = Task("transcribe", lambda model: _engine_can(model, "transcribe"))
EMBED = Task("embed", lambda model: _engine_can(model, "embed"))
TOKENIZE = Task("tokenize", lambda model: model.has(ArClient))
TASKS = {
    "chat": CHAT,
    "look": READ_MEDIA,
    "draw": DRAW,
    "edit": EDIT,
    "speak": SPEAK,
    "transcribe": TRANSCRIBE,
    "embed": EMBED,
}


class Catalog:
    """The served models. Their list is replaced, never changed, since another thread than the gateway's starts them."""

    def __init__(self, models: Sequence[DeployedModel]) -> None:
        self.models, self.created = models, int(time.time())
        self._order = [model.name for model in models]

    def rearrange(self, order: Sequence[str], models: Sequence[DeployedModel]) -> None:
        """Offers just these models. `order` also names those that `update` will add."""
        self._order = list(order)
        self.models = sorted(models, key=lambda model: self._order.index(model.name))

    def update(self, ready: DeployedModel) -> None:
        self.rearrange(self._order, [*(model for model in self.models if model.name != ready.name), ready])

    def remove(self, name: str) -> None:
        self.models = [model for model in self.models if model.name != name]

    @property
    def names(self) -> list[str]:
        return [name for model in self.models for name in model.all_names]

    def named(self, name: str) -> DeployedModel:
        """The model of this name or alias. For an adapter, it is the model under that name, which the engine knows."""
        for model in self.models:
            if name in model.all_names:
                return model if name in model.config.aliases else replace(model, name=name)
        served = ", ".join(self.names)
        raise NotFound(f"There is no model called {name!r}. This server has: {served}", "model", "model_not_found")

    def first_able(self, name: str | None, task: Task) -> DeployedModel | None:
        """The model that `choose` would give, ready or not, if there is one."""
        return next(filter(task.is_possible, self._meant_by(name)), None)

    def choose(self, name: str | None, task: Task, must_be_ready: bool = True) -> DeployedModel:
        """The model for a task: the one named or, without a name or with one of OpenAI's, the first that can do it."""
        if model := self.first_able(name, task):
            if must_be_ready and not model.clients:
                raise Unavailable(f"The model {model.name!r} is still starting. Try again soon.", code="model_starting")
            return model
        subject = "No model of this server can" if self._means_any(name) else f"The model {name!r} cannot"
        raise BadRequest(f"{subject} {task.verb}", "model")

    def _means_any(self, name: str | None) -> bool:
        return not name or is_openais_name(name, self.names)

    def _meant_by(self, name: str | None) -> Sequence[DeployedModel]:
        return self.models if self._means_any(name) else [self.named(str(name))]


def is_openais_name(name: str | None, served: Container[str]) -> bool:
    """Whether a client names one of OpenAI's models, and not one that is served under that name."""
    return name is not None and name not in served and OPENAI_NAME.fullmatch(name) is not None


def engine_facts(model: DeployedModel) -> EngineFacts:
    return model.client(ArClient).facts if model.clients and model.has(ArClient) else EngineFacts()


def _engine_can(model: DeployedModel, task: str) -> bool:
    told = engine_facts(model).tasks
    return task in (model.family.engine_tasks if told is None else told)


def check_context(model: DeployedModel, tokens: int, what: str) -> None:
    """Refuses more tokens than the model's context holds. `what` begins the message."""
    if (limit := engine_facts(model).context_limit) and tokens > limit:
        raise BadRequest(
            f"{what} {tokens:,} tokens, and this model's context limit is {limit:,}; "
            "send less text or fewer images, or ask for fewer tokens",
            code="context_length_exceeded",
        )
