"""Keeps the two sequences of a guided grid in step. vLLM's scheduler has no stable interface, so this stays tiny."""

from typing import Any

from vllm.v1.request import Request

from baton.models.ar.scheduler import FairScheduler, extra_arguments
from baton.models.family import PAIR_KEY


def _pair_of(request: Request) -> str | None:
    return extra_arguments(request).get(PAIR_KEY)


class PairScheduler(FairScheduler):
    """Admits a guided sequence and its guide together, and lets neither get ahead of the other.

    A sequence that ran without its partner samples nothing, and runs its last token again in a later step.

    The two enter the queue side by side. Admission takes from its head and preemption puts back at its head, so at most
    one sequence is ever running without its partner, and that partner is next in line.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._awaiting_partner: dict[str, Request] = {}  # by pair: whichever of the two arrived first

    def add_request(self, request: Request) -> None:
        if (pair := _pair_of(request)) is not None:
            if pair not in self._awaiting_partner:
                self._awaiting_partner[pair] = request
                return
            super().add_request(self._awaiting_partner.pop(pair))
        super().add_request(request)

    def finish_requests(self, request_ids: Any, status: Any) -> list[Request]:
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        if ids is None:  # vLLM's way to finish every request
            self._awaiting_partner = {}
        else:
            self._awaiting_partner = {
                pair: request for pair, request in self._awaiting_partner.items() if request.request_id not in ids
            }
        return super().finish_requests(request_ids, status)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(*args, **kwargs)
        for request in self.running:
            if request.num_computed_tokens == request.num_tokens and _pair_of(request):
                request.num_computed_tokens -= 1
        return outputs
