"""Which jobs are let in, and which take the next step. Plain Python, with no device."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.fairness import MOST_OVERTAKES, Share, weights_of
from baton.kv_transfer.pages import PageTable

Job = TypeVar("Job")

LEAST_TURN = 256  # tokens; a pass of fewer takes about as long, so they count as many
RESERVE = 8  # one page in so many is kept for lanes that have none


class StepScheduler(Generic[Job]):
    """Fills each pass up to a budget of tokens. Lanes get tokens by their weights, and a lane's jobs take turns.

    A pass lasts until the first lane has stepped all its jobs, so a lane with little to do has short passes.
    """

    def __init__(
        self, budget: int, tokens: Callable[[Job], int], share: Callable[[Job], Share] = lambda _: Share()
    ) -> None:
        self.jobs: list[Job] = []  # those that have waited longest first
        self._budget, self._tokens, self._share = budget, tokens, share
        self._ahead: dict[Share, float] = {}  # the tokens for its weight that a lane has had more than the others

    def next_pass(self) -> list[Job]:
        """The jobs for the next pass. One that is larger than the budget has a pass to itself."""
        if not self.jobs:
            return []
        weights = weights_of(map(self._share, self.jobs))
        ahead = {share: self._ahead.get(share, 0) for share in weights}
        starts, ends = {}, dict(ahead)  # how far ahead its lane would be before each job, and after its last
        for job in self.jobs:
            starts[job] = ends[self._share(job)]
            ends[self._share(job)] += self._tokens(job) / weights[self._share(job)]
        horizon = max(min(ends.values()), min(ahead.values()) + LEAST_TURN / max(weights.values()))
        chosen: list[Job] = []
        room = self._budget
        for job in sorted(self.jobs, key=starts.__getitem__):
            if starts[job] < horizon and (self._tokens(job) <= room or not chosen):
                chosen.append(job)
                room -= self._tokens(job)
                ahead[self._share(job)] += self._tokens(job) / weights[self._share(job)]
        left_out = [job for job in self.jobs if job not in chosen]
        passed = min([horizon, *(starts[job] for job in left_out)])
        self._ahead = {share: max(0, lead - passed) for share, lead in ahead.items()}
        self.jobs = left_out + chosen
        return chosen


@dataclass(eq=False)
class Ticket:
    """A request's claim on a replica: room for its jobs, and pages for the contexts that they share."""

    jobs: int
    page_count: int
    on_admit: Callable[[], object]
    share: Share = field(default_factory=Share)
    pages: range | None = None
    overtakes: int = 0  # that it has suffered while it waited for pages


class Admission:
    """Lets requests in as pages and jobs allow: first the lane that has least for its weight, and each lane in order.

    A lane with nothing running is let in past `max_jobs`, up to twice as many, and only it may take the last pages.
    """

    def __init__(self, pages: PageTable, max_jobs: int) -> None:
        self.pages = pages
        self._max_jobs = max_jobs
        self._running = Counter[Share]()  # jobs
        self._waiting: list[Ticket] = []

    @property
    def running(self) -> int:
        return self._running.total()

    @property
    def queued(self) -> int:
        return sum(ticket.jobs for ticket in self._waiting)

    def enter(self, ticket: Ticket) -> None:
        self._waiting.append(ticket)
        self._admit()

    def leave(self, ticket: Ticket) -> None:
        """Gives up a ticket's place. Its pages stay taken until `free`, because a producer may still write to them."""
        if ticket.pages is None:
            self._waiting.remove(ticket)
        else:
            self._running -= Counter({ticket.share: ticket.jobs})
        self._admit()

    def free(self, ticket: Ticket) -> None:
        if ticket.pages is not None:
            self.pages.give_back(ticket.pages)
            self._admit()

    def _admit(self) -> None:
        while ticket := self._next_with_pages():
            self._waiting.remove(ticket)
            self._running[ticket.share] += ticket.jobs
            ticket.on_admit()

    def _next_with_pages(self) -> Ticket | None:
        """Gives pages to the next ticket that can have them. Only an idle lane passes one that cannot, for a while."""
        firsts: dict[Share, Ticket] = {}
        for ticket in self._waiting:
            firsts.setdefault(ticket.share, ticket)
        weights = weights_of([*self._running, *firsts])
        passed: list[Ticket] = []
        for share in sorted(firsts, key=lambda share: self._running[share] / weights[share]):
            ticket = firsts[share]
            if passed and (self._running[share] or passed[0].overtakes == MOST_OVERTAKES):
                return None
            ticket.pages = self.pages.take(ticket.page_count) if self._has_room(ticket) else None
            if ticket.pages is not None:
                for overtaken in passed:
                    overtaken.overtakes = min(overtaken.overtakes + 1, MOST_OVERTAKES)
                return ticket
            passed.append(ticket)
        return None

    def _has_room(self, ticket: Ticket) -> bool:
        if not self._running[ticket.share]:
            return not self.running or self.running + ticket.jobs <= 2 * self._max_jobs
        open_pages = self.pages.capacity - self.pages.capacity // RESERVE
        return self.running + ticket.jobs <= self._max_jobs and self.pages.held + ticket.page_count <= open_pages
