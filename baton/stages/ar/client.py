"""The calls that `replica.ArStage` answers, and their messages. Calls with the same key go to the same replica."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from baton.kv_transfer.messages import Destination, Receipt
from baton.models.family import Generation
from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.models.speech import Encoded, Utterance
from baton.models.transcription import Heard, Recording
from baton.rpc.messages import Call
from baton.stages.kind import StageClient


@dataclass(frozen=True)
class EngineFacts:
    """What only a running engine knows. The defaults stand for one that has not started yet, or for none."""

    context_limit: int | None = None
    tasks: frozenset[str] | None = None  # as a family's `engine_tasks`
    reads_media: bool = True
    reads_sound: bool = False  # in a chat
    languages: Mapping[str, str] = field(default_factory=dict)  # that it transcribes: their names, by their codes
    may_reason: bool = True
    chooses_tools: bool = True  # it is shown the tools, and its calls can be told from its text
    shows_tool_calls: bool = True  # its template has a form for the calls of earlier turns
    resumes: bool = True  # it can go on with a text that another replica began


@dataclass(frozen=True)
class Attachment:
    """A picture's pixels or a video's file, as a part of a message. Ray copies an array without holding up Python."""

    data: np.ndarray
    is_video: bool = False


@dataclass(frozen=True)
class ChatOrder:
    """An OpenAI chat request. With a `prompt`, its messages are not read."""

    body: Mapping[str, Any]
    prompt: Prompt | None = None


@dataclass(frozen=True)
class Tokens:
    """Some of what the engine has written. `generate` leaves out the token that stopped it."""

    ids: tuple[int, ...]
    text: str


@dataclass(frozen=True)
class Text:
    """OpenAI's response as one JSON text, or some of its stream's events."""

    reply: str
    written: tuple[Tokens, ...] = ()  # the outputs of the engine that it was made of
    input_tokens: int = 0  # of the whole request
    is_finished: bool = False  # the engine has written its last token


@dataclass(frozen=True)
class Frames:
    codes: np.ndarray  # [frames, codes]
    finish_reason: str | None  # "stop" or "length" in an utterance's last message, which may have no frames


@dataclass(frozen=True)
class ExportOrder:
    id: str
    prompts: tuple[Prompt, ...]
    image_shape: Size
    destination: Destination


class ArClient(StageClient):
    facts = EngineFacts()

    async def connect(self) -> None:
        self.facts = await self.deployment.call(Call("facts", ()))

    async def encode_clip(self, samples: np.ndarray) -> Encoded:
        return await self.deployment.call(Call("encode_clip", (samples,)))

    def chat(self, order: ChatOrder, key: str, written: Sequence[Tokens]) -> AsyncGenerator[Text, None]:
        """Yields the answer, or with `written` the rest of a stream that had begun so. So does `complete`."""
        return self.deployment.stream(Call("chat", (order, written)), key)

    def complete(self, body: Mapping[str, Any], key: str, written: Sequence[Tokens]) -> AsyncGenerator[Text, None]:
        return self.deployment.stream(Call("complete", (body, written)), key)

    def embed(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        """Yields vLLM's response, once. So do the next two."""
        return self.deployment.stream(Call("embed", (body,)))

    def tokenize(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        return self.deployment.stream(Call("tokenize", (body,)))

    def detokenize(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        return self.deployment.stream(Call("detokenize", (body,)))

    def transcribe(self, recording: Recording) -> AsyncGenerator[Heard, None]:
        return self.deployment.stream(Call("transcribe", (recording,)))

    def exceeds_context(self, texts: Sequence[str]) -> AsyncGenerator[bool, None]:
        """Yields, once, whether these texts alone are sure to have more tokens than the context holds."""
        return self.deployment.stream(Call("exceeds_context", (texts,)))

    def generate(self, generation: Generation, key: str) -> AsyncGenerator[Tokens, None]:
        return self.deployment.stream(Call("generate", (generation,)), key)

    def generate_frames(self, utterance: Utterance) -> AsyncGenerator[Frames, None]:
        return self.deployment.stream(Call("generate_frames", (utterance,)))

    async def export(self, order: ExportOrder, key: str, sent_to: list[str]) -> Receipt:
        """Has the prompts prefilled and written to the destination. `sent_to` gains each actor that may write there."""
        return await self.deployment.call(Call("export", (order,), sent_to), key)

    async def cancel_export(self, export_id: str) -> None:
        """Asks all replicas, once, to end an export early."""
        await self.deployment.call_all("cancel_export", export_id)

    async def cancel_export_at(self, actor: str, export_id: str) -> None:
        """Returns once that actor will write nothing more of an export, since it has said so or is dead."""
        await self.deployment.call_until_confirmed(actor, "cancel_export", export_id)
