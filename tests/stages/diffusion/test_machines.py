"""Seeded state machines: whatever happens in whatever order, all that is held has one owner and is given back."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from vllm.v1.request import RequestStatus

from baton.kv_transfer import connector
from baton.kv_transfer.messages import Destination, Receipt, RowFormat, TransferError, Write
from baton.kv_transfer.pages import PageTable
from baton.kv_transfer.reports import Held
from baton.models.prompt import Prompt
from baton.models.size import Size
from baton.rpc.deployment import ReplicaLost
from baton.rpc.routing import PrefixRouter
from baton.stages.ar.client import ArClient
from baton.stages.diffusion import replica as stage
from baton.stages.diffusion.client import DrawOrder
from baton.stages.diffusion.scheduler import Admission, StepScheduler, Ticket

FORMAT = RowFormat(1, 1, 2, "float32", 4)
PICK = st.integers(0, 99)


def take(items, pick):
    return items.pop(pick % len(items))


class HandOver(RuleBasedStateMachine):
    """The real diffusion stage and the scheduler's half of the real connector. The rules play all that lies between."""

    def __init__(self):
        super().__init__()
        self.loop, self.drain, stage.DRAIN_SECONDS = asyncio.new_event_loop(), stage.DRAIN_SECONDS, 0
        self.clients, self.prefilling, self.writing, self.unreachable, self.painting = [], [], [], [], []
        self.stage = own = stage.DiffusionStage.__new__(stage.DiffusionStage)
        own._admission, own._counters = Admission(PageTable(8), max_jobs=4), Counter()
        producer = SimpleNamespace(call=self.export, call_all=lambda *_: asyncio.sleep(0), in_reach=nullcontext)
        producer.call_until_confirmed = lambda actor, method, export_id: self.deaths[export_id].wait()
        own._ar, self.deaths = ArClient(producer), {}
        own._pool = SimpleNamespace(
            format=FORMAT,
            receiving=nullcontext,
            destination=lambda pages: Destination(b"", "DRAM", 0, pages.start, len(pages), FORMAT),
            read=lambda pages, receipt: [pages],
        )
        own._painter = SimpleNamespace(start=lambda settings, contexts, *_: contexts[0].runs)
        own._runner = SimpleNamespace(submit=self.painting.append)
        self.restart_engine()

    def restart_engine(self):
        self.connector, self.reports = connector.WriteConnector.__new__(connector.WriteConnector), [Held(0)]
        self.connector._held, self.connector._new = {}, []
        self.connector._reporter = SimpleNamespace(send=self.reports.append)

    async def export(self, call, key):
        [order] = call.arguments
        first = order.destination.address
        export = SimpleNamespace(call=call, order=order, pages=range(first, first + order.destination.rows))
        export.answer = self.loop.create_future()
        self.prefilling.append(export)
        return await asyncio.shield(export.answer)

    def end_prefill(self, export, status):
        arguments = connector.write_arguments(Write(export.order.id, 0, export.order.destination))
        request = SimpleNamespace(request_id=export.order.id, status=status, **arguments)
        return self.connector.request_finished(request, list(export.pages))[0]

    def settle(self):
        for _ in range(30):
            self.loop.run_until_complete(asyncio.sleep(0))

    @rule(pages=st.integers(1, 9))
    def ask(self, pages):
        async def draw():
            order = DrawOrder(((Prompt.of_text(*range(16 * pages)),),), Size(1, 1), None, (0,), "")
            return [picture async for picture in self.stage.draw(order)]

        self.clients.append(self.loop.create_task(draw()))

    @precondition(lambda self: self.clients)
    @rule(pick=PICK)
    def leave(self, pick):
        self.clients[pick % len(self.clients)].cancel()

    @precondition(lambda self: self.prefilling)
    @rule(pick=PICK, is_aborted=st.booleans())
    def prefill(self, pick, is_aborted):
        export = take(self.prefilling, pick)
        status = RequestStatus.FINISHED_ABORTED if is_aborted else RequestStatus.FINISHED_LENGTH_CAPPED
        assert self.end_prefill(export, status) != is_aborted
        export.answer.set_exception(TransferError("aborted")) if is_aborted else self.writing.append(export)

    @precondition(lambda self: self.writing)
    @rule(pick=PICK, fails=st.booleans())
    def write(self, pick, fails):
        export = take(self.writing, pick)
        self.connector.update_connector_output(SimpleNamespace(finished_sending={export.order.id}))
        export.answer.set_exception(TransferError("failed")) if fails else export.answer.set_result(
            Receipt((), (), (0,), (1, 1))
        )

    @rule()
    def lose_the_producer(self):
        for export in (*self.prefilling, *self.writing):
            export.death = self.deaths[export.order.id] = asyncio.Event()
            export.answer.set_exception(ReplicaLost("lost", silent_actor="producer"))
            self.unreachable.append(export)
        self.prefilling, self.writing = [], []
        self.restart_engine()

    @precondition(lambda self: self.unreachable)
    @rule(pick=PICK)
    def learn_of_its_death(self, pick):
        take(self.unreachable, pick).death.set()

    @precondition(lambda self: self.painting)
    @rule(pick=PICK, fails=st.booleans())
    def paint(self, pick, fails):
        job = take(self.painting, pick)
        job.on_pixels(np.zeros(1), False, 1, 0)
        job.on_end(MemoryError() if fails else None)

    @invariant()
    def what_may_be_written_or_read_is_held_by_one_owner(self):
        self.settle()
        used = [export.pages for export in (*self.prefilling, *self.writing, *self.unreachable)]
        used += [job.start() for job in self.painting]
        assert sorted(used, key=min) == self.stage._admission.pages._taken
        held = [report.blocks for report in self.reports if isinstance(report, Held)][-1]
        assert held == sum(len(export.pages) for export in self.writing)

    def teardown(self):
        while any(open := (self.prefilling, self.writing, self.unreachable, self.painting)):
            steps = (self.prefill, self.write, lambda pick, _: self.learn_of_its_death(pick), self.paint)
            next(step for step, some in zip(steps, open, strict=True) if some)(0, False)
            self.settle()
        assert all(
            client.done() and (client.cancelled() or client.exception() or client.result()) for client in self.clients
        )
        assert (self.stage._admission.running, self.stage._admission.queued, self.stage._admission.pages.held) == (
            0,
            0,
            0,
        )
        stage.DRAIN_SECONDS = self.drain
        self.loop.close()


class Scheduling(RuleBasedStateMachine):
    """Admission and the step scheduler together, with jobs that come, go, and change their size."""

    def __init__(self):
        super().__init__()
        self.admission, self.scheduler = (
            Admission(PageTable(12), max_jobs=5),
            StepScheduler(100, lambda job: job.tokens),
        )
        self.waiting = []

    @rule(pages=st.integers(1, 12), tokens=st.integers(1, 150), steps=st.integers(1, 6))
    def arrive(self, pages, tokens, steps):
        def admit():
            assert self.waiting.pop(0) is job
            self.scheduler.jobs.append(job)

        job = Ticket(1, pages, admit)
        job.tokens, job.steps, job.passed_over = tokens, steps, 0
        self.waiting.append(job)
        self.admission.enter(job)

    @precondition(lambda self: self.waiting or self.scheduler.jobs)
    @rule(pick=PICK)
    def cancel(self, pick):
        self.retire(take([*self.waiting, *self.scheduler.jobs], pick))

    @precondition(lambda self: self.scheduler.jobs)
    @rule(pick=PICK)
    def stop_guiding(self, pick):
        job = take([*self.scheduler.jobs], pick)
        job.tokens = -(-job.tokens // 2)

    @rule()
    def step(self):
        chosen = self.scheduler.next_pass()
        assert sum(job.tokens for job in chosen) <= 100 or len(chosen) == 1
        for job in self.scheduler.jobs:
            job.passed_over = 0 if job in chosen else job.passed_over + 1
            assert job.passed_over < 5
        for job in chosen:
            job.steps -= 1
            if not job.steps:
                self.retire(job)

    def retire(self, job):
        (self.waiting if job in self.waiting else self.scheduler.jobs).remove(job)
        self.admission.leave(job)
        self.admission.free(job)

    @invariant()
    def the_counts_are_true_and_nobody_waits_for_nothing(self):
        assert (self.admission.running, self.admission.queued) == (len(self.scheduler.jobs), len(self.waiting))
        assert self.admission.pages.held == sum(job.page_count for job in self.scheduler.jobs)
        assert bool(self.waiting) <= len(self.scheduler.jobs) <= 5


TestHandOver, TestScheduling = HandOver.TestCase, Scheduling.TestCase
TestHandOver.settings = settings(max_examples=60, stateful_step_count=30)


def test_pages_wait_for_a_producer_whose_call_was_sent_again_to_another():
    machine = HandOver()
    machine.ask(1)
    machine.settle()
    answered = machine.deaths[machine.prefilling[0].order.id] = asyncio.Event()
    for actor in ("the first", "the second"):
        replica = SimpleNamespace(actor_id=actor.encode())
        PrefixRouter.on_attempt(None, SimpleNamespace(args=[machine.prefilling[0].call]), replica)
    for step in (machine.prefill, machine.write, machine.paint):
        step(0, False)
        machine.settle()
    assert (len(machine.clients[0].result()), machine.stage._admission.pages.held) == (1, 1)
    answered.set()
    machine.settle()
    machine.teardown()
