"""Which served model a request is for."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request

from baton.cluster.deployed import DeployedModel
from baton.errors import ApiError, BadRequest, NotFound, Unavailable
from baton.server.pipelines.context import RequestContext
from baton.server.routes.aliases import with_defaults
from baton.server.routes.bodies import Fields, flatten, read_fields

USUAL_ANSWER = 1024
UNTOLD = {404: "There is no such model.", 503: "A stage has no working replica. With a key, this says which."}
OPENAI_NAME = re.compile(r"dall-e-\d|tts-1.*|gpt-(image-|\d).*|chatgpt-.*|o\d(-.*)?")


@dataclass(frozen=True)
class Task:
    verb: str
    is_possible: Callable[[DeployedModel], bool]


CHAT = Task("chat", lambda model: model.family.chats)
READ_MEDIA = Task("read images or other media", lambda model: model.family.chats and model.engine.reads_media)
DRAW = Task("draw", lambda model: model.family.painter is not None)
EDIT = Task("edit images", lambda model: model.family.edits)
SPEAK = Task("speak", lambda model: model.family.speaker is not None)
TASKS = {"chat": CHAT, "look": READ_MEDIA, "draw": DRAW, "edit": EDIT, "speak": SPEAK}


class Catalog:
    """The list of models is replaced, never changed, since the thread that starts them is not the gateway's."""

    def __init__(self, models: Sequence[DeployedModel]) -> None:
        self.models, self.created = models, int(time.time())

    def update(self, ready: DeployedModel) -> None:
        self.models = [ready if model.name == ready.name else model for model in self.models]

    def remove(self, name: str) -> None:
        self.models = [model for model in self.models if model.name != name]

    @property
    def names(self) -> list[str]:
        return [name for model in self.models for name in model.config.names]

    def named(self, name: str) -> DeployedModel:
        """An alias leads to its model. An adapter is its model under another name, which the engine knows too."""
        for model in self.models:
            if name in model.config.names:
                return model if name in model.config.aliases else replace(model, name=name)
        served = ", ".join(self.names)
        raise NotFound(f"There is no model called {name!r}. This server has: {served}", "model", "model_not_found")

    async def read(self, request: Request) -> Fields:
        """A request's fields, over the defaults of the alias that it names."""
        visit = request.scope["visit"]
        fields = await read_fields(request, visit.limits)
        visit.model_name = next((one.name for one in self.models if fields.get("model") in one.config.names), "")
        for model in self.models:
            if defaults := model.config.aliases.get(str(fields.get("model"))):
                return with_defaults(fields, flatten(defaults), model.family)
        return fields

    def only_draws(self, name: str | None) -> bool:
        """Whether a chat under this name can be answered with pictures, and not with text."""
        models = self._meant_by(name)
        return any(map(DRAW.is_possible, models)) and not any(map(CHAT.is_possible, models))

    def choose(self, name: str | None, task: Task, must_be_ready: bool = True) -> DeployedModel:
        """Without a name, or with one of OpenAI's, the first model that can do the task."""
        for model in filter(task.is_possible, self._meant_by(name)):
            if must_be_ready and not model.stages:
                raise Unavailable(f"The model {model.name!r} is still starting. Try again soon.", code="model_starting")
            return model
        subject = "No model of this server can" if self._means_any(name) else f"The model {name!r} cannot"
        raise BadRequest(f"{subject} {task.verb}", "model")

    def _means_any(self, name: str | None) -> bool:
        return not name or (OPENAI_NAME.fullmatch(name) is not None and name not in self.names)

    def _meant_by(self, name: str | None) -> Sequence[DeployedModel]:
        return self.models if self._means_any(name) else [self.named(str(name))]


def check_context(model: DeployedModel, tokens: int, what: str) -> None:
    if (limit := model.engine.context_limit) and tokens > limit:
        raise BadRequest(
            f"{what} {tokens:,} tokens, and this model's context limit is {limit:,}; "
            "send less text or fewer images, or ask for fewer tokens",
            code="context_length_exceeded",
        )


def text_work(model: DeployedModel, characters: int, choices: int, max_tokens: int | None) -> int:
    """In tokens, roughly, before there is a tokenizer. What is past the context will be refused, and is not counted."""
    context = model.engine.context_limit or USUAL_ANSWER
    return min(characters // 4, choices * context) + choices * min(max_tokens or USUAL_ANSWER, context)


@contextmanager
def naming_no_model(visit: RequestContext) -> Iterator[None]:
    """For the routes that are open without a key: a stranger's errors do not tell what is served."""
    try:
        yield
    except ApiError as error:
        if not visit.is_stranger:
            raise
        raise type(error)(UNTOLD.get(error.status, "No such model can do that."), error.param, error.code) from None


async def _catalog(request: Request) -> Catalog:
    return request.app.state.catalog


Served = Annotated[Catalog, Depends(_catalog)]
