"""Splits a model's thought from its answer, as the text arrives in pieces."""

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
