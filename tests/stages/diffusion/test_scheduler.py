from hypothesis import given
from hypothesis import strategies as st

from baton.kv_transfer.pages import PageTable
from baton.stages.diffusion.scheduler import Admission, StepScheduler, Ticket


@given(st.lists(st.integers(1, 150), min_size=1, max_size=12))
def test_a_pass_keeps_to_its_budget_and_no_job_starves(sizes):
    scheduler = StepScheduler(100, sizes.__getitem__)
    scheduler.jobs += range(len(sizes))
    passes = [scheduler.next_pass() for _ in range(3 * len(sizes))]
    for index, jobs in enumerate(passes):
        tokens = sum(sizes[job] for job in jobs)
        assert tokens <= 100 or len(jobs) == 1
        assert all(tokens + size > 100 for job, size in enumerate(sizes) if job not in jobs)
        if index >= len(sizes):
            assert set().union(*passes[index - len(sizes) : index]) == set(range(len(sizes)))


def entered(admission, jobs, pages):
    ticket = Ticket(jobs, pages, on_admit=lambda: None)
    admission.enter(ticket)
    return ticket


def test_a_waiting_request_holds_no_pages_and_is_not_overtaken():
    admission = Admission(PageTable(10), max_jobs=8)
    first, large, small = (entered(admission, 1, pages) for pages in (4, 8, 1))
    assert (large.pages, small.pages, admission.pages.held, admission.queued) == (None, None, 4, 2)
    admission.leave(first)
    admission.free(first)
    assert (admission.running, admission.pages.held) == (2, 9)


def test_a_request_with_more_jobs_than_the_limit_runs_alone():
    admission = Admission(PageTable(10), max_jobs=2)
    many, later = entered(admission, 5, 1), entered(admission, 1, 1)
    assert many.pages
    assert not later.pages
    admission.leave(later)
    assert (admission.running, admission.queued) == (5, 0)


def test_pages_that_may_still_be_written_are_not_given_out_again():
    admission = Admission(PageTable(10), max_jobs=1)
    admission.leave(entered(admission, 1, 4))
    assert entered(admission, 1, 4).pages == range(4, 8)
