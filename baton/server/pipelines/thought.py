"""Splits a model's thought from its answer, as the text arrives in pieces."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from baton.server.pipelines.text_stream import DONE, EVENT_END, chunks_in

OPEN, CLOSE = "<think>", "</think>"


class ThoughtSplitter:
    """A text that opens with <think> is a thought up to </think>. The tags and the space around them are dropped."""

    def __init__(self) -> None:
        self._state = "undecided"  # then "thinking", "between" and "answering", or "answering" at once
        self._held = ""
        self._has_thought = False

    def feed(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The new part of the thought and of the answer. What may turn out to be a tag is held back."""
        self._held += text
        thought = ""
        if self._state == "undecided":
            opening = self._held.lstrip()
            if opening.startswith(OPEN):
                self._state, self._held = "thinking", opening.removeprefix(OPEN)
            elif is_last or not OPEN.startswith(opening):
                self._state = "answering"
        if self._state == "thinking":
            thought = self._take_thought(is_last)
        if self._state == "between":
            self._held = self._held.lstrip()
            self._state = "answering" if self._held else "between"
        if self._state != "answering":
            return thought, ""
        answer, self._held = self._held, ""
        return thought, answer

    def _take_thought(self, is_last: bool) -> str:
        held = self._held if self._has_thought else self._held.lstrip()
        thought, tag, rest = held.partition(CLOSE)
        if tag:
            self._state, self._held = "between", rest
            return thought.rstrip()
        unsure = 0 if is_last else max(size for size in range(len(CLOSE)) if held.endswith(CLOSE[:size]))
        thought = held[: len(held) - unsure].rstrip()
        self._held = held[len(thought) :]
        self._has_thought |= bool(thought)
        return thought


async def with_thoughts_apart(
    replies: AsyncGenerator[str, None], is_stream: bool, is_shown: bool
) -> AsyncGenerator[str, None]:
    """Moves the thought of each choice of a chat's answer from its `content` to its `reasoning`."""
    splitters = defaultdict[int, ThoughtSplitter](ThoughtSplitter)
    async with aclosing(replies):
        async for reply in replies:
            if is_stream:
                events = (
                    f"data: {_split(chunk, 'delta', splitters, is_shown)}{EVENT_END}" for chunk in chunks_in(reply)
                )
                yield "".join(events) + (DONE if reply.endswith(DONE) else "")
            else:
                yield _split(reply, "message", splitters, is_shown)


def _split(reply: str, key: str, splitters: Mapping[int, ThoughtSplitter], is_shown: bool) -> str:
    completion = json.loads(reply)
    for choice in completion.get("choices", ()):
        said, is_last = choice[key], choice.get("finish_reason") is not None
        thought, said["content"] = splitters[choice["index"]].feed(said.get("content") or "", is_last)
        if thought and is_shown:
            said["reasoning"] = thought
    return json.dumps(completion, separators=(",", ":"))
