"""What the engine is doing and has done, from the figures that vLLM sends with each step's outputs."""

import time
from collections import Counter
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats


class EngineStats(StatLoggerBase):
    def __init__(self) -> None:
        self.running = self.queued = self.steps = 0
        self.stepped_at = time.monotonic()
        names = ("prefilled_tokens", "cached_tokens", "generated_tokens", "encoded_items", "preemptions")
        self.counters = Counter(dict.fromkeys((*names, "engine_steps", "sequence_steps"), 0))

    def record(
        self, scheduler_stats: SchedulerStats | None, iteration_stats: IterationStats | None, *args: Any, **kwargs: Any
    ) -> None:
        self.steps, self.stepped_at = self.steps + 1, time.monotonic()
        if scheduler_stats:
            self.running, self.queued = scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs
            self.counters["preemptions"] += scheduler_stats.num_preempted_reqs
            for step in scheduler_stats.iteration_records:
                self.counters["prefilled_tokens"] += step.num_ctx_tokens
                self.counters["encoded_items"] += step.num_encoder_inputs
                if batch := step.num_ctx_requests + step.num_generation_requests:
                    self.counters.update(engine_steps=1, sequence_steps=batch)
        if iteration_stats:
            self.counters["cached_tokens"] += iteration_stats.prompt_token_stats.cached_tokens
            self.counters["generated_tokens"] += iteration_stats.num_generation_tokens

    def log_engine_initialized(self) -> None:
        """There is nothing to count yet."""
