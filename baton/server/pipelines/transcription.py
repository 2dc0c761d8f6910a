"""The way of a recording: decode it, cut it at silences, and have the pieces transcribed side by side."""

import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from baton.cluster.deployed import DeployedModel
from baton.errors import Interrupted
from baton.models.sound.clips import decode_recording
from baton.models.transcription import PIECE_SECONDS, SAMPLE_RATE, Heard, Recording, Segment
from baton.server.media.recordings import Piece, Samples, cut_at_silences, unless_silent
from baton.server.pipelines.catalog import engine_facts
from baton.server.pipelines.context import RequestContext
from baton.server.pipelines.languages import code_among
from baton.server.schemas import ListeningBody, pick_seeds
from baton.stages.ar.client import ArClient
from baton.tasks import in_order

UNIT = "recording_seconds"
PIECES_AT_ONCE = 16  # for each replica
WITHOUT_SPACES = ("ja", "km", "lo", "my", "th", "yue", "zh")


class TranscriptionPipeline:
    """One recording's transcript. `text`, `language`, `segments` and `tokens` are complete once `run` has ended."""

    def __init__(
        self, request: RequestContext, model: DeployedModel, body: ListeningBody, translates: bool = False
    ) -> None:
        """Checks the request and takes its place in the queue. Then `read` or `take` must give it the sound."""
        self._request, self._model, self._body, self._translates = request, model, body, translates
        self._ar, self._languages = model.client(ArClient), engine_facts(model).languages
        self.language = code_among(self._languages, body.asked_language)
        request.check("prompt", len(body.hint), "transcription_prompt_characters")
        request.admit(model, self._ar, UNIT)
        self.text, self.seconds, self.tokens = "", 0.0, 0
        self.segments: list[Segment] = []
        self._pieces: list[Piece] = []

    async def read(self, source: str | bytes, param: str) -> None:
        limits = self._request.limits
        data = await self._request.media.read(source, param, limits.recording_bytes)
        await self.take(decode_recording(data, SAMPLE_RATE, limits.recording_seconds, param))

    async def take(self, parts: Iterable[Samples]) -> None:
        """Cuts the sound. Each piece takes a turn of its own, so a long one holds up no other."""
        media, pieces, began = self._request.media, cut_at_silences(parts), time.monotonic()

        def next_piece(start: float) -> tuple[int, Piece | None]:
            samples = next(pieces, None)
            return (0, None) if samples is None else (len(samples), unless_silent(start, samples))

        while True:
            count, piece = await media.work(partial(next_piece, self.seconds), memory=0)
            if not count:
                break
            self.seconds += count / SAMPLE_RATE
            if piece:
                media.hold(piece.samples.nbytes)
                self._pieces.append(piece)
        self._request.add_phases({"read": time.monotonic() - began})
        await self._request.add_work(self._model, self._ar, PIECE_SECONDS * len(self._pieces), UNIT)

    @property
    def language_name(self) -> str:
        return self._languages.get(self.language or "", "")

    async def run(self, wants_segments: bool = False, wants_drafts: bool = False) -> AsyncGenerator[str, None]:
        """Yields the text as it grows. The first piece with words in it decides the language for the rest."""
        began, seeds = time.monotonic(), pick_seeds(self._body.seed, len(self._pieces))
        self._request.usage["recording_milliseconds"] += round(1000 * self.seconds)

        def call(piece: Piece, seed: int) -> AsyncGenerator[str | tuple[Piece, Heard], None]:
            asked = self._body.temperature, self._body.hint, self._translates, wants_segments, wants_drafts
            return self._hear(piece, Recording(piece.samples, self.language, seed, *asked, piece.seems_voiceless))

        calls = map(call, self._pieces, seeds)
        while not (self.language or self.text) and (first := next(calls, None)):
            async with aclosing(self._gather([first], 1)) as texts:
                async for text in texts:
                    yield text
        at_once = PIECES_AT_ONCE * self._model.count_replicas(self._ar.deployment.stage)
        async with aclosing(self._gather(calls, at_once)) as texts:
            async for text in texts:
                yield text
        self._request.add_phases({"transcribe": time.monotonic() - began})

    async def finish(self, wants_segments: bool = False) -> str:
        async with aclosing(self.run(wants_segments)) as texts:
            return "".join([text async for text in texts])

    async def _gather(
        self, calls: Iterable[AsyncGenerator[str | tuple[Piece, Heard], None]], at_once: int
    ) -> AsyncGenerator[str, None]:
        """Joins the pieces' texts, and notes what else they have."""
        gap = self._gap()
        async with aclosing(in_order(calls, at_once)) as outputs:
            async for output in outputs:
                if isinstance(output, str):
                    self._request.mark_first("token")
                    text, gap = gap + output, ""
                    self.text += text
                    yield text
                else:
                    self._note(*output)
                    gap = self._gap()

    def _gap(self) -> str:
        return " " if self.text and (self._translates or self.language not in WITHOUT_SPACES) else ""

    def _note(self, piece: Piece, heard: Heard) -> None:
        self.language = self.language or (heard.language if heard.text.strip() else None)
        self.segments += _moved(heard.segments, piece.start)
        self.tokens += heard.tokens
        self._request.usage["output_tokens"] += heard.tokens

    async def _hear(self, piece: Piece, recording: Recording) -> AsyncGenerator[str | tuple[Piece, Heard], None]:
        """Yields a piece's text as it grows, and then all that was heard. A retry writes it again from its seed."""
        shown, heard = "", Heard("")
        async with aclosing(self._request.with_retries(lambda: self._ar.transcribe(recording), resumes=True)) as drafts:
            async for heard in drafts:
                if (text := heard.text.strip()).startswith(shown) and text != shown:
                    yield text[len(shown) :]
                    shown = text
        if heard.text.strip() != shown:
            raise Interrupted("A replica was lost, and another did not hear the same words. Try again.")
        yield piece, heard


def _moved(segments: Sequence[Segment], seconds: float) -> list[Segment]:
    return [replace(one, start=round(one.start + seconds, 3), end=round(one.end + seconds, 3)) for one in segments]
