"""Which jobs are let in, and which take the next step. Plain Python, with no device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.kv_transfer.pages import PageTable

Job = TypeVar("Job")


class StepScheduler(Generic[Job]):
    """Fills each pass up to a budget of tokens, beginning with the job that has waited longest."""

    def __init__(self, budget: int, tokens: Callable[[Job], int]) -> None:
        self.jobs: list[Job] = []
        self._budget, self._tokens = budget, tokens

    def next_pass(self) -> list[Job]:
        """The jobs for the next pass. One that is larger than the budget has a pass to itself."""
        chosen: list[Job] = []
        left_out: list[Job] = []
        room = self._budget
        for job in self.jobs:
            tokens = self._tokens(job)
            if tokens <= room or not chosen:
                chosen.append(job)
                room -= tokens
            else:
                left_out.append(job)
        self.jobs = left_out + chosen
        return chosen


@dataclass(eq=False)
class Ticket:
    """A request's claim on a replica: room for its jobs, and pages for the contexts that they share."""

    jobs: int
    page_count: int
    on_admit: Callable[[], object]
    pages: range | None = None


class Admission:
    """Lets requests in as pages and jobs allow: first come, first served, so that small ones starve no large one."""

    def __init__(self, pages: PageTable, max_jobs: int) -> None:
        self.pages = pages
        self.running = 0
        self._max_jobs = max_jobs
        self._waiting: deque[Ticket] = deque()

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
            self.running -= ticket.jobs
        self._admit()

    def free(self, ticket: Ticket) -> None:
        if ticket.pages is not None:
            self.pages.give_back(ticket.pages)
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            ticket = self._waiting[0]
            if self.running and self.running + ticket.jobs > self._max_jobs:
                return
            ticket.pages = self.pages.take(ticket.page_count)
            if ticket.pages is None:
                return
            self.running += self._waiting.popleft().jobs
            ticket.on_admit()
