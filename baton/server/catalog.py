"""Which served model a request is for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request

from baton.errors import BadRequest, NotFound
from baton.stages.deploy import DeployedModel

OPENAI_NAME = re.compile(r"dall-e-\d|tts-1.*|gpt-(image-|\d).*|chatgpt-.*|o\d(-.*)?")


@dataclass(frozen=True)
class Task:
    verb: str
    is_possible: Callable[[DeployedModel], bool]


CHAT = Task("chat", lambda model: model.family.chats)
READ_MEDIA = Task("read images or other media", lambda model: model.family.chats and model.engine.reads_media)
DRAW = Task("draw", lambda model: model.family.painter is not None)
EDIT = Task("edit images", lambda model: model.family.edits)
SPEAK = Task("speak", lambda model: model.family.vocoder is not None)


@dataclass(frozen=True)
class Catalog:
    models: Sequence[DeployedModel]
    created: int

    @property
    def names(self) -> list[str]:
        return [name for model in self.models for name in (model.name, *model.adapters)]

    def named(self, name: str) -> DeployedModel:
        """An adapter is its base model under another name."""
        for model in self.models:
            if name in (model.name, *model.adapters):
                return replace(model, name=name)
        served = ", ".join(self.names)
        raise NotFound(f"There is no model called {name!r}. This server has: {served}", "model", "model_not_found")

    def choose(self, name: str | None, task: Task) -> DeployedModel:
        """Without a name, or with one of OpenAI's, the first model that can do the task."""
        is_any = not name or (OPENAI_NAME.fullmatch(name) and name not in self.names)
        for model in self.models if is_any else [self.named(str(name))]:
            if task.is_possible(model):
                return model
        subject = "No model of this server can" if is_any else f"The model {name!r} cannot"
        raise BadRequest(f"{subject} {task.verb}", "model")


def check_context(model: DeployedModel, tokens: int, what: str) -> None:
    if tokens > (limit := model.engine.context_limit):
        raise BadRequest(
            f"{what} {tokens:,} tokens, and this model's context limit is {limit:,}; "
            "send less text or fewer images, or ask for fewer tokens",
            code="context_length_exceeded",
        )


async def _catalog(request: Request) -> Catalog:
    return request.app.state.catalog


Served = Annotated[Catalog, Depends(_catalog)]
