"""vLLM's engine as the stage uses it: it knows each request's lane, keeps its transcript, and checks its numbers."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM

from baton.errors import not_finite
from baton.models.ar.scheduler import SHARE, WRITTEN, Resuming
from baton.stages.ar.engine.transcript import TRANSCRIPT
from baton.telemetry.traces import current_trace


class Engine(AsyncLLM):
    @property
    def can_resume(self) -> bool:
        """Whether it can go on with a text. It cannot under a scheduler that the user or the model has named."""
        return issubclass(self.vllm_config.scheduler_config.get_scheduler_cls(), Resuming)

    async def add_request(self, request_id: str, prompt: Any, params: Any, **options: Any) -> Any:
        lane = {SHARE: tuple(current_trace().share)}
        if isinstance(params, PoolingParams):
            params.extra_kwargs = (params.extra_kwargs or {}) | lane
        else:
            params.extra_args = (params.extra_args or {}) | lane
        if (transcript := TRANSCRIPT.get()) and transcript.written_ids:
            params.extra_args[WRITTEN] = transcript.written_ids
        return await super().add_request(request_id, prompt, params, **options)

    def generate(self, *arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
        outputs = _checked(super().generate(*arguments, **options))
        return transcript.follow(outputs) if (transcript := TRANSCRIPT.get()) else outputs

    async def encode(self, *arguments: Any, **options: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(super().encode(*arguments, **options)) as outputs:
            async for output in outputs:
                if not output.outputs.data.isfinite().all():
                    raise not_finite("embedding")
                yield output


async def _checked(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Fails a request whose logits are not numbers. vLLM counts those, and samples from them all the same."""
    async with aclosing(outputs):
        async for output in outputs:
            if output.metrics and output.metrics.is_corrupted:
                raise not_finite("answer")
            yield output
