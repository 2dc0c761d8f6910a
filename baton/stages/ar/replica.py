"""One replica of the `ar` stage. It keeps nothing between calls, except vLLM's prefix cache."""

import asyncio
import os
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels

from baton.errors import Interrupted, StartError
from baton.kv_transfer.connector import transfer_config
from baton.kv_transfer.messages import Receipt
from baton.kv_transfer.reports import Listener
from baton.models.family import Generation
from baton.models.speech import Encoded, Utterance
from baton.models.transcription import Heard, Recording, Transcriber
from baton.rpc.messages import Load
from baton.stages.ar import plugin
from baton.stages.ar.client import ChatOrder, EngineFacts, ExportOrder, Frames, Text, Tokens
from baton.stages.ar.engine.adapters import Adapters
from baton.stages.ar.engine.arguments import engine_arguments, start_engine
from baton.stages.ar.engine.stats import EngineStats
from baton.stages.ar.engine.transcript import Transcript
from baton.stages.ar.export import Exporter
from baton.stages.ar.frames import FrameSource
from baton.stages.ar.generate import engine_seed, generate
from baton.stages.ar.text.length import has_more_tokens
from baton.stages.ar.text.service import TextService
from baton.stages.ar.text.tokens import TokenService
from baton.stages.runtime.freezing import LATE_SECONDS, Children, FreezeDetector, Reading
from baton.stages.runtime.replica import Stage
from baton.stages.runtime.spec import ReplicaSpec
from baton.tasks import joined

# A message through Ray costs as much as a small model's token, so the events of a stream share one.
SHORTEST_PAUSE, PAUSE_FOR_EACH_STREAM, LONGEST_PAUSE = 0.05, 0.015, 0.25
TASKS = {"generate": "chat", "transcription": "transcribe", "embed": "embed"}  # by vLLM's names for them
# Most models need neither of these, nor the time that it takes to import them.
EMBEDDINGS = "baton.stages.ar.text.embeddings:EmbeddingService"
TRANSCRIBER = "baton.stages.ar.text.transcriber:VllmTranscriber"


class ArStage(Stage):
    def __init__(self, spec: ReplicaSpec) -> None:
        family = spec.open_family()
        self._folder = tempfile.TemporaryDirectory(prefix="ar")
        failure_file, report_address = Path(self._folder.name, "failure"), f"ipc://{self._folder.name}/reports"
        os.environ[plugin.FAILURE_FILE] = str(failure_file)
        transfer = transfer_config(report_address, family.exported_layers) if spec.partners else None
        self._adapters = Adapters(spec.section.adapters)
        arguments = engine_arguments(spec, family, Path(self._folder.name), transfer, self._adapters.engine_defaults())
        self._stats = EngineStats()
        self._engine = start_engine(arguments, self._stats, failure_file)
        self._models = OpenAIServingModels(self._engine, [BaseModelPath(spec.model, spec.model)])
        self._family, self._chat_config = family, spec.section.chat
        self._detector, self._processes = FreezeDetector(spec.patience), Children()
        self._frames = FrameSource(self._engine)
        self._exporter = Exporter(self._engine, Listener(report_address, arguments.tensor_parallel_size))

    async def start(self) -> None:
        """Builds a service for each task that the engine turns out to have."""
        engine, config, family = self._engine, self._engine.model_config, self._family
        supported = await engine.get_supported_tasks()
        tasks = frozenset(TASKS[task] for task in supported if task in TASKS) - (set() if family.chats else {"chat"})
        if not TASKS.keys() & set(supported):
            raise StartError("This model classifies or scores, and Baton's must generate, transcribe or embed")
        facts = EngineFacts(config.max_model_len, tasks, config.supports_multimodal_inputs, resumes=engine.can_resume)
        if "chat" in tasks:
            self._text = TextService(engine, self._models, family, self._chat_config)
            facts = self._text.completed(facts)
        if "embed" in tasks:
            self._embeddings = resolve_name(EMBEDDINGS)(engine, self._models, self._chat_config)
        if "transcribe" in tasks:
            self._transcriber: Transcriber = resolve_name(family.transcriber or TRANSCRIBER)(
                engine, self._models, family
            )
            facts = replace(facts, languages=dict(self._transcriber.languages))
        self._tokens = TokenService(engine, self._models, self._text.renderer if "chat" in tasks else None)
        self._facts = facts
        if engine.vllm_config.lora_config:
            await self._adapters.load(self._models)

    async def facts(self) -> EngineFacts:
        return self._facts

    def chat(self, order: ChatOrder, written: Sequence[Tokens]) -> AsyncGenerator[Text, None]:
        return self._answer(partial(self._text.chat, order), written)

    def complete(self, body: Mapping[str, Any], written: Sequence[Tokens]) -> AsyncGenerator[Text, None]:
        return self._answer(partial(self._text.complete, body), written)

    async def embed(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        yield await self._embeddings.embed(body)

    async def tokenize(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        yield await self._tokens.tokenize(body)

    async def detokenize(self, body: Mapping[str, Any]) -> AsyncGenerator[Text, None]:
        yield await self._tokens.detokenize(body)

    def transcribe(self, recording: Recording) -> AsyncGenerator[Heard, None]:
        return self._transcriber.transcribe(replace(recording, seed=engine_seed(recording.seed)))

    async def exceeds_context(self, texts: Sequence[str]) -> AsyncGenerator[bool, None]:
        tokenizer, most = self._engine.renderer.tokenizer, self._engine.model_config.max_model_len
        yield tokenizer is not None and await asyncio.to_thread(has_more_tokens, tokenizer, texts, most)

    def generate(self, generation: Generation) -> AsyncGenerator[Tokens, None]:
        return generate(self._engine, generation)

    def generate_frames(self, utterance: Utterance) -> AsyncGenerator[Frames, None]:
        return self._frames.generate(utterance)

    async def encode_clip(self, samples: np.ndarray) -> Encoded:
        return await self._frames.encode_clip(samples)

    async def export(self, order: ExportOrder) -> Receipt:
        return await self._exporter.export(order)

    async def cancel_export(self, export_id: str) -> None:
        await self._exporter.cancel(export_id)

    async def _answer(
        self, start: Callable[[Transcript], AsyncGenerator[str, None]], written: Sequence[Tokens]
    ) -> AsyncGenerator[Text, None]:
        transcript = Transcript(written)
        uncounted = len(transcript.written_ids)  # which the engine reports as its own with its first output
        async with aclosing(joined(start(transcript), self._pause)) as replies:
            async for reply in replies:
                self._stats.counters["generated_tokens"] -= uncounted
                uncounted = 0
                yield transcript.message(reply)

    def _pause(self) -> float:
        """The seconds between two messages of one stream."""
        return min(SHORTEST_PAUSE + PAUSE_FOR_EACH_STREAM * self._stats.running, LONGEST_PAUSE)

    def load(self) -> Load:
        counters = {**self._stats.counters, **self._exporter.counters}
        held_blocks = self._exporter.held_blocks + self._frames.remembered
        return Load(self._stats.running, self._stats.queued, held_blocks, counters)

    def worked_at(self) -> float:
        return self._detector.worked_at

    async def check_health(self) -> None:
        if self._engine.errored:
            raise Interrupted("An engine died. Try again.")
        now, stats = time.monotonic(), self._stats
        has_work = bool(stats.running or self._engine.output_processor.has_unfinished_requests())
        used = self._processes.cpu_seconds(is_late=has_work and now > stats.stepped_at + LATE_SECONDS)
        self._detector.check(Reading(now, stats.steps, has_work, self._processes.are_stopped(), used))
