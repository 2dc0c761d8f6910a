"""Transcripts through vLLM's own serving code, for a model whose family has no `transcriber`."""

import io
import wave
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import UploadFile
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.transcription.serving import OpenAIServingTranscription
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.entrypoints.speech_to_text.translation.serving import OpenAIServingTranslation
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import BadRequest
from baton.models.family import Family
from baton.models.transcription import SAMPLE_RATE, Heard, Recording, Segment, Transcriber
from baton.stages.ar.text.plain_text import ControlTokens
from baton.stages.ar.text.protocol import answer_of


class VllmTranscriber(Transcriber):
    """Gives each piece one segment, since few of these models write timestamps."""

    def __init__(self, engine: AsyncLLM, models: OpenAIServingModels, family: Family) -> None:
        self._transcription = OpenAIServingTranscription(engine, models, request_logger=None)
        self._translation = OpenAIServingTranslation(engine, models, request_logger=None)
        self._controls = ControlTokens(engine.renderer.tokenizer, family.checkpoint.chat_template)
        model = self._transcription.model_cls
        self.languages = {
            code: name.lower() for code, name in {**model.get_other_languages(), **model.supported_languages}.items()
        }

    async def transcribe(self, recording: Recording) -> AsyncGenerator[Heard, None]:
        if self._controls.are_spelled([recording.prompt], allows_tags=False):
            raise BadRequest("prompt: it spells one of the model's control tokens", "prompt")
        if recording.seems_voiceless:
            yield Heard("")
            return
        sound = _as_wav(recording)
        fields: dict[str, Any] = {
            name: getattr(recording, name) for name in ("language", "prompt", "temperature", "seed")
        }
        if recording.translates:
            request = TranslationRequest(file=UploadFile(io.BytesIO()), to_language="en", **fields)
            answer = await answer_of(lambda: self._translation.create_translation(sound, request))
        else:
            request = TranscriptionRequest(file=UploadFile(io.BytesIO()), **fields)
            answer = await answer_of(lambda: self._transcription.create_transcription(sound, request))
        segments = (Segment(0, len(recording.samples) / SAMPLE_RATE, answer.text),) if answer.text.strip() else ()
        yield Heard(answer.text, request.language, segments)  # vLLM notes there a language that it has detected


def _as_wav(recording: Recording) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((recording.samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return file.getvalue()
