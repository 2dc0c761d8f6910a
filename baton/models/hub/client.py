"""The hub's HTTP client, made to try again after a server's error. Its library does so only for some requests."""

from functools import cache, partial
from typing import Any

import httpx2
from huggingface_hub import get_session, set_client_factory
from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_attempt, wait_exponential

TRIES = 3


class PatientClient(httpx2.Client):
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        retrying = Retrying(
            retry=retry_if_result(lambda response: response.is_server_error),
            wait=wait_exponential(),
            stop=stop_after_attempt(TRIES),
            before_sleep=lambda state: _last_response(state).close(),
            retry_error_callback=_last_response,
        )
        return retrying(super().send, request, **options)


def _last_response(state: RetryCallState) -> httpx2.Response:
    assert state.outcome is not None
    return state.outcome.result()


@cache
def be_patient() -> None:
    """Has the hub's library use that client, with the settings of its own."""
    usual = get_session()
    settings = {"event_hooks": usual.event_hooks, "follow_redirects": usual.follow_redirects, "timeout": usual.timeout}
    set_client_factory(partial(PatientClient, **settings))  # type: ignore[arg-type]
