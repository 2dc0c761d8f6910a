"""What the engine has written for one text, so that it can be counted, and so that another replica can go on with it.

vLLM's serving code keeps state as it words a stream: its parsers of tools and thoughts, and its counts. To go on, it is
shown the earlier outputs again, one by one, and the events that it makes of them are dropped.
"""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput

from baton.stages.ar.client import Text, Tokens


class Transcript:
    def __init__(self, written: Sequence[Tokens]) -> None:
        """`written` is what the client has had from other replicas."""
        self.written_ids = [token for tokens in written for token in tokens.ids]
        self.is_replaying = False
        self._written = written
        self._new: list[Tokens] = []
        self._input_tokens, self._is_finished = 0, False

    def message(self, text: str) -> Text:
        """Some events for the client, with all that was written since the last message."""
        new, self._new = tuple(self._new), []
        return Text(text, new, self._input_tokens, self._is_finished)

    async def follow(self, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Passes on one request's outputs, and records them. They begin with what was written before, if any was."""
        is_first, known_characters = True, sum(len(tokens.text) for tokens in self._written)
        async with aclosing(outputs):
            async for output in outputs:
                if is_first:
                    is_first = False
                    self._input_tokens += len(output.prompt_token_ids or ())
                    for earlier in self._replay(output):
                        yield earlier
                for choice in output.outputs:
                    known = min(known_characters, len(choice.text))
                    choice.text, known_characters = choice.text[known:], known_characters - known
                    self._new.append(Tokens(tuple(choice.token_ids), choice.text))
                self._is_finished = output.finished
                yield output

    def _replay(self, first: Any) -> Iterator[Any]:
        """Yields the earlier outputs again, and takes their tokens out of the first new one."""
        self.is_replaying = True
        for tokens in self._written:
            earlier, unread = copy(first), [{token: Logprob(0.0)} for token in tokens.ids]
            earlier.outputs, earlier.finished = (
                [CompletionOutput(0, tokens.text, list(tokens.ids), None, unread)],
                False,
            )
            yield earlier
        self.is_replaying = False
        for choice in first.outputs:
            choice.token_ids = choice.token_ids[len(self.written_ids) :]


TRANSCRIPT = ContextVar[Transcript | None]("transcript", default=None)
"""That of the text which this task is answering."""
