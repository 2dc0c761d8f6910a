"""Has the engine transcribe a piece of sound. The one pass that writes the text also finds the language."""

import asyncio
import math
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE
from vllm import SamplingParams
from vllm.renderers.inputs.preprocess import parse_enc_dec_prompt
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import ApiError, BadRequest
from baton.models.transcription import SAMPLE_RATE, Heard, Recording, Segment, Transcriber
from baton.models.whisper.ar.rules import ANY_LANGUAGE, rules_for
from baton.models.whisper.ar.segments import read_spans
from baton.models.whisper.family import Whisper

NO_SPEECH = 0.6  # the probability above which its authors take a piece for silence
SHORTEST_REST = 0.2  # seconds, of sound that is worth another pass


@dataclass
class _Pass:
    """What the model has written for some sound so far."""

    language: str | None
    tokens: list[int] = field(default_factory=list)  # after the opening
    avg_logprob: float = 0
    no_speech_prob: float = 0


class WhisperTranscriber(Transcriber):
    def __init__(self, engine: AsyncLLM, _: Any, family: Whisper) -> None:
        self._engine, self._tokenizer, self._vocabulary = engine, engine.renderer.tokenizer, family.vocabulary
        self._codes = {token: code for code, token in family.vocabulary.languages.items()}
        self.languages = {code: LANGUAGES.get(code, code) for code in self._codes.values() or ["en"]}
        own = (family.own_language or "").strip("<|>").lower() if self._codes else "en"
        self._own_language = TO_LANGUAGE_CODE.get(own, own) or None

    async def transcribe(self, recording: Recording) -> AsyncGenerator[Heard, None]:
        if recording.translates and not self._codes:
            raise BadRequest("This model knows only English, so it cannot translate", "model")
        recording = replace(recording, language=recording.language or self._own_language)
        if recording.wants_segments:
            yield await self._in_segments(recording)
            return
        async with aclosing(self._write(recording)) as passes:
            async for written in passes:
                text = self._text(written.tokens).rstrip("\ufffd")  # the rest of that character is yet to come
                yield Heard(text, written.language, tokens=len(written.tokens))

    async def _in_segments(self, recording: Recording) -> Heard:
        segments: list[Segment] = []
        seconds, offset, count = len(recording.samples) / SAMPLE_RATE, 0.0, 0
        while True:
            rest = replace(recording, samples=recording.samples[round(offset * SAMPLE_RATE) :], wants_drafts=False)
            [written] = [one async for one in self._write(rest)]
            spans, heard = read_spans(written.tokens, self._vocabulary.first_timestamp, seconds - offset)
            scores = written.avg_logprob, written.no_speech_prob
            for span in spans:
                if (text := self._text(span.tokens)).strip():
                    segments.append(Segment(offset + span.start, offset + span.end, text, tuple(span.tokens), *scores))
            recording, offset = replace(recording, language=written.language), offset + heard
            count += len(written.tokens)
            if not heard or seconds - offset < SHORTEST_REST:
                return Heard("".join(one.text for one in segments), written.language, tuple(segments), count)

    async def _write(self, recording: Recording) -> AsyncGenerator[_Pass, None]:
        """Yields one pass when it is whole, and as it grows if drafts are wanted."""
        is_scored = recording.wants_segments or recording.seems_voiceless
        prompt, opening = [*await self._before(recording.prompt), self._vocabulary.start], self._opening(recording)
        if not is_scored and ANY_LANGUAGE not in opening:  # whether there is speech shows only after the start token
            prompt, opening = [*prompt, *opening], []
        parameters = SamplingParams(
            temperature=recording.temperature,
            seed=recording.seed,
            max_tokens=self._engine.model_config.max_model_len - len(prompt),
            detokenize=False,
            output_kind=RequestOutputKind.CUMULATIVE if recording.wants_drafts else RequestOutputKind.FINAL_ONLY,
            extra_args=rules_for(len(prompt) + len(opening), recording.wants_segments, opening),
            **({"logprobs": 1, "logprob_token_ids": [self._vocabulary.no_speech]} if is_scored else {}),
        )
        sound = {"prompt_token_ids": [0], "multi_modal_data": {"audio": (recording.samples, SAMPLE_RATE)}}
        asked = parse_enc_dec_prompt({"encoder_prompt": sound, "decoder_prompt": {"prompt_token_ids": prompt}})
        [inputs] = await self._engine.renderer.render_cmpl_async([asked])
        async with aclosing(self._engine.generate(inputs, parameters, uuid.uuid4().hex)) as outputs:
            async for output in outputs:
                yield self._read(output.outputs[0], recording, len(opening))

    def _opening(self, recording: Recording) -> list[int]:
        vocabulary, opening = self._vocabulary, []
        if vocabulary.languages:
            language = vocabulary.languages[recording.language] if recording.language else ANY_LANGUAGE
            opening = [language, vocabulary.tasks["translate" if recording.translates else "transcribe"]]
        return opening if recording.wants_segments else [*opening, vocabulary.no_timestamps]

    async def _before(self, text: str) -> list[int]:
        """A client's prompt as plain text: its end, if it is longer than the half of the context that it may take."""
        if not text.strip():
            return []
        # Given in two parts, no spelling of a special token is whole.
        parts = f" {text.strip()}".replace("<|", "<\0|").split("\0")
        encoded = await asyncio.to_thread(self._tokenizer, parts, add_special_tokens=False)
        tokens = [token for some in encoded["input_ids"] for token in some]
        return [self._vocabulary.previous, *tokens[1 - self._engine.model_config.max_model_len // 2 :]]

    def _read(self, written: Any, recording: Recording, opening: int) -> _Pass:
        if written.finish_reason not in (None, "stop", "length"):
            raise ApiError("The engine gave up on this request.")
        tokens = list(written.token_ids)
        result = _Pass(recording.language or self._codes[tokens[0]])
        result.tokens = [token for token in tokens[opening:] if token != self._vocabulary.end]
        if written.logprobs:
            logprobs = [some[token].logprob for some, token in zip(written.logprobs, tokens, strict=True)][opening:]
            result.avg_logprob = sum(logprobs) / max(1, len(logprobs))
            result.no_speech_prob = math.exp(written.logprobs[0][self._vocabulary.no_speech].logprob)
        return _Pass(recording.language) if recording.seems_voiceless and result.no_speech_prob > NO_SPEECH else result

    def _text(self, tokens: Sequence[int]) -> str:
        words = [token for token in tokens if token < self._vocabulary.end]
        return self._tokenizer.decode(words, clean_up_tokenization_spaces=False)
