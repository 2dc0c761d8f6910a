"""A whole model in one process, as a baseline: the same engine and networks, without HTTP, Ray or NIXL."""

import io
import os
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from PIL import Image
from vllm import LLMEngine, SamplingParams

from baton.bench.rows import seconds
from baton.models.ar.inputs import engine_input
from baton.models.family import ONLY_CACHE, Drawing, DrawRequest, Turn
from baton.models.nn.network import tune
from baton.models.painter import Context
from baton.models.prompt import Prompt
from baton.models.size import SizeWish
from baton.models.speech import SpeechRequest
from baton.models.vocoder import Stream
from baton.server.media.pictures import decode_image, open_image
from baton.stages.ar.engine.arguments import engine_arguments
from baton.stages.ar.prefixes import share_prefixes
from baton.stages.runtime.spec import ReplicaSpec

ANY_SIZE = SizeWish()
set_threads = torch.set_num_threads  # vLLM's CPU worker disables the one on the module


class Inline:
    def __init__(self, ar: ReplicaSpec, second: ReplicaSpec, is_plain: bool) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._family, self._scratch, self._threads = ar.open_family(), tempfile.TemporaryDirectory(), second.threads
        device, dtype = torch.device(second.device), getattr(torch, second.dtype)
        network = second.import_class(self._family)
        self._network = network.load(self._family.checkpoint, device, dtype)
        tune(self._network, compiles=device.type == "cuda" and bool(self._family.painter))
        if is_plain:
            resolve_name(str(self._family.workloads.unbatch))(self._network)
        self._engine = LLMEngine.from_engine_args(engine_arguments(ar, self._family, Path(self._scratch.name)))
        self._scheduler = self._engine.engine_core.engine_core.scheduler

    def timed(self, method: str, *arguments: Any) -> float:
        with torch.inference_mode():
            return seconds(lambda: getattr(self, method)(*arguments))

    def draw(self, parts: Sequence[str | bytes], fields: Mapping[str, Any], wish: SizeWish = ANY_SIZE) -> bytes:
        """Draws a PNG file from texts and picture files, as the server does."""
        plan = self._plan(parts, fields, wish)
        [prompts] = plan.contexts([])
        distinct = list(dict.fromkeys(prompts))
        sharing = share_prefixes(distinct)
        runs = [self._prefill(tail.prompt)[:, tail.start :] for tail in sharing.tails]
        contexts = {
            prompt: Context(tuple(runs[index][:, :rows] for index, rows in slices), prompt.rope)
            for prompt, slices in zip(distinct, sharing.contexts, strict=True)
        }
        set_threads(self._threads)
        canvas = self._network.start(
            plan.settings, [contexts[prompt] for prompt in prompts], plan.size, fields.get("seed", 0)
        )
        while canvas.step < canvas.steps:
            self._network.step([canvas])
        pixels = self._network.decode(canvas.latent).to(torch.uint8).contiguous().cpu().numpy()
        Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()

    def prefill_rate(self, parts: Sequence[str | bytes]) -> float:
        """The useful GFLOP/s at which the engine encodes and prefills the main context of an edit."""
        prompt = self._plan(parts, {}, ANY_SIZE).inputs
        flops = resolve_name(str(self._family.workloads.prefill_flops))(self._family, prompt)
        return flops / 1e9 / self.timed("_prefill", prompt)

    def first_sound(self, request: SpeechRequest) -> None:
        self._network.decode([Stream()], [self._first_frame(request)])

    def frame_rate(self, request: SpeechRequest) -> float:
        """The frames a second that the engine writes, after the first."""
        self._first_frame(request)
        began = time.perf_counter()
        while self._engine.has_unfinished_requests():
            self._engine.step()
        return (request.max_frames - 1) / (time.perf_counter() - began)

    def _plan(self, parts: Sequence[str | bytes], fields: Mapping[str, Any], wish: SizeWish) -> Drawing:
        read = [one if isinstance(one, str) else decode_image(open_image(one, "image"), "image") for one in parts]
        return self._family.plan_drawing(DrawRequest([Turn("user", read)], wish, [0], fields))

    def _first_frame(self, request: SpeechRequest) -> torch.Tensor:
        utterance = self._family.plan_speech(request)
        carrier = {"logprobs": utterance.frame_codes, "flat_logprobs": True, "extra_args": dict(utterance.options)}
        [written] = self._first_token(
            utterance.prompt, max_tokens=request.max_frames, ignore_eos=True, **carrier
        ).outputs
        return torch.tensor([written.logprobs.token_ids[1:]])

    def _prefill(self, prompt: Prompt) -> torch.Tensor:
        """A prompt's KV [layers, tokens, heads, width], read from the cache while its request holds the blocks."""
        output = self._first_token(prompt, max_tokens=2, ignore_eos=True, extra_args={ONLY_CACHE: True})
        [[blocks]] = [self._scheduler.kv_cache_manager.get_block_ids(one.request_id) for one in self._scheduler.running]
        layers = self._engine.vllm_config.compilation_config.static_forward_context.values()
        rows = torch.stack([layer.kv_cache[blocks].transpose(1, 2).flatten(0, 1) for layer in layers])
        self._engine.abort_request([output.request_id])
        return rows[:, : len(prompt)]

    def _first_token(self, prompt: Prompt, **options: Any) -> Any:
        parameters = SamplingParams(temperature=0, detokenize=False, **options)
        self._engine.add_request(uuid.uuid4().hex, engine_input(prompt), parameters)
        while not (outputs := self._engine.step()):
            pass
        return outputs[0]
