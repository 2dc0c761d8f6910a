"""vLLM's scheduler, made fair and able to resume a text. Its interface is not stable, so `turns.py` decides."""

import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from baton.fairness import Share
from baton.models.ar.turns import LEAST_CHUNK, Admission, PrefillPace, Turns, Unit
from baton.models.family import PAIR_KEY
from baton.vllm_private import preempt

SHARE = "share"  # in the `extra_args` of every request: its lane
WRITTEN = "written"  # in those of a resumed one: the tokens that another replica has written for it
WAITS_FOR_ROOM = (RequestStatus.WAITING, RequestStatus.PREEMPTED)  # and not for its grammar


def extra_arguments(request: Request) -> dict[str, Any]:
    """What the stage has attached to a request, which either writes or is pooled into an embedding."""
    return (request.pooling_params.extra_kwargs if request.pooling_params else request.sampling_params.extra_args) or {}


class Resuming(Scheduler):
    """Takes a request with written tokens as it takes a preempted one, so that limits, penalties and seeds hold.

    Those tokens lead its first output, which brings the detokenizer and its stop strings to the same point.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._before_output, self._before_grammar = WeakSet[Request](), WeakSet[Request]()

    def add_request(self, request: Request) -> None:
        if written := extra_arguments(request).get(WRITTEN):
            request.append_output_token_ids(written)
            request.num_preemptions = 1  # or vLLM would not expect a cache hit past the prompt
            self._before_output.add(request)
            self._before_grammar.add(request)
        super().add_request(request)

    def get_grammar_bitmask(self, scheduled: Any) -> Any:
        for request in list(self._before_grammar):
            if request.request_id in scheduled.num_scheduled_tokens:  # so its grammar has been compiled
                self._before_grammar.remove(request)
                self.structured_output_manager.accept_tokens(request, extra_arguments(request)[WRITTEN])
        return super().get_grammar_bitmask(scheduled)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        resumed = {request.request_id: request for request in self._before_output}
        by_client = super().update_from_output(*args, **kwargs)
        for output in (output for some in by_client.values() for output in some.outputs) if resumed else ():
            if output.new_token_ids and (request := resumed.pop(output.request_id, None)):
                self._before_output.remove(request)
                output.new_token_ids = [*extra_arguments(request)[WRITTEN], *output.new_token_ids]
        return by_client


class FairScheduler(Resuming):
    """Orders vLLM's queues by lanes before each step, and keeps the steps short."""

    max_num_scheduled_tokens: int  # vLLM's budget for a step

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_tokens = self.max_num_scheduled_tokens
        self._longest_chunk = self.scheduler_config.long_prefill_token_threshold or self._most_tokens
        self._pace, self._prefills = PrefillPace(), dict[int, tuple[int, float]]()  # tokens and start, by step
        self._last_steps = WeakKeyDictionary[Request, int]()
        self._without_room = WeakKeyDictionary[Request, int]()  # each with the overtakes that it has suffered

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        lanes = {tuple(extra_arguments(request).get(SHARE, ())) for request in self.requests.values()}
        admission = self._take_turns() if len(lanes) > 1 and self.policy == SchedulingPolicy.FCFS else None
        if self.scheduler_config.enable_chunked_prefill:
            self._limit_prefills()
        scheduled = super().schedule(*args, **kwargs)
        if admission:
            self._note_outcome(admission, scheduled)
        prefilled = sum(count for count in scheduled.num_scheduled_tokens.values() if count > 1)
        if prefilled >= LEAST_CHUNK and not scheduled.scheduled_encoder_inputs:
            self._prefills[id(scheduled)] = prefilled, time.monotonic()
        return scheduled

    def update_from_output(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if prefill := self._prefills.pop(id(scheduled), None):
            self._pace.record(prefill[0], time.monotonic() - prefill[1])
        return super().update_from_output(scheduled, *args, **kwargs)

    def _note_outcome(self, admission: Admission[Request], scheduled: Any) -> None:
        """Notes whether the first in line found room. Only vLLM can tell, and only by letting it in or not."""
        first = admission.first.waiting[0]
        if admission.first.waiting[-1].status == RequestStatus.RUNNING:
            for unit in admission.passed:
                self._without_room[unit.waiting[0]] = unit.overtakes + 1
        elif first.status in WAITS_FOR_ROOM and scheduled.total_num_scheduled_tokens < self.max_num_scheduled_tokens:
            self._without_room.setdefault(first, 0)

    def _take_turns(self) -> Admission[Request] | None:
        """Carries out this step's decisions."""
        for request in self.running:
            self._without_room.pop(request, None)
        turns = Turns(list(self._units()))
        self.running[:] = [request for unit in turns.running_order() for request in unit.running]
        if current_platform.is_cpu():  # on a GPU, more rows make a step little longer
            for request in (request for unit in turns.to_rest() for request in unit.running):
                request.next_decode_eligible_step = self.current_step + 2
            for request in self.running:
                if request.next_decode_eligible_step <= self.current_step + 1:
                    self._last_steps[request] = self.current_step
        if admission := turns.admission(len(self.running) >= self.max_num_active_reqs, self.current_step):
            for request in reversed(admission.set_aside.running if admission.set_aside else []):
                preempt(self, request)
            for request in reversed(admission.first.waiting):
                self.waiting.remove_request(request)
                self.waiting.prepend_request(request)
        return admission

    def _units(self) -> Iterator[Unit[Request]]:
        units: dict[str, Unit[Request]] = {}
        for request in (*self.running, *self.waiting):
            extras = extra_arguments(request)
            if (key := extras.get(PAIR_KEY, request.request_id)) not in units:
                units[key] = Unit(Share(*extras.get(SHARE, ())), request.arrival_time, self._last_steps.get(request, 0))
            unit = units[key]
            unit.tokens += request.num_tokens
            if request in self._without_room:
                unit.lacked_room, unit.overtakes = True, self._without_room[request]
            (unit.running if request.status == RequestStatus.RUNNING else unit.waiting).append(request)
        return iter(units.values())

    def _limit_prefills(self) -> None:
        """Divides a short step among the prompts under way, with a part for those that wait."""
        prompts = sum(request.is_prefill_chunk for request in self.running) + bool(self.waiting)
        chunk = min(self._pace.for_each(prompts), self._longest_chunk)
        budget = max(self._pace.tokens, chunk * prompts) + len(self.running)
        if span := self._longest_span():
            chunk, budget = max(chunk, span), self._most_tokens
        self.scheduler_config.long_prefill_token_threshold = chunk
        self.max_num_scheduled_tokens = min(budget, self._most_tokens)

    def _longest_span(self) -> int:
        """The tokens of the largest picture that is yet to be prefilled, if this model needs one in a single step."""
        if not self.scheduler_config.disable_chunked_mm_input:
            return 0
        places = ((item.mm_position, request) for request in self.requests.values() for item in request.mm_features)
        return max(
            (place.length for place, request in places if place.offset + place.length > request.num_computed_tokens),
            default=0,
        )


class AsyncFairScheduler(FairScheduler, AsyncScheduler):
    """The same, for an engine that prepares a step while the one before it runs."""
