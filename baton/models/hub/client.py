"""The hub's HTTP client, made to try again after a server's error. Its library does so only for some requests."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import httpx2
from huggingface_hub import get_session, set_client_factory
from huggingface_hub.errors import GatedRepoError
from tenacity import RetryCallState, Retrying, retry_if_result, stop_after_attempt, wait_exponential

from baton.errors import StartError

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
def _be_patient() -> None:
    """Has the hub's library use that client, with the settings of its own."""
    usual = get_session()
    settings = {"event_hooks": usual.event_hooks, "follow_redirects": usual.follow_redirects, "timeout": usual.timeout}
    set_client_factory(partial(PatientClient, **settings))  # type: ignore[arg-type]


@contextmanager
def hub_errors(source: str) -> Iterator[None]:
    """Surrounds every call of the hub's library, and words its failures."""
    _be_patient()
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and the disk each have their own kinds
        reason = " ".join([line for line in str(error).strip().splitlines() if line][:2]) or type(error).__name__
        if isinstance(error, GatedRepoError):
            reason = "it is gated. Accept its licence on the hub, and set HF_TOKEN"
        raise StartError(f"{source} is not a folder, and the model hub did not supply it: {reason}") from None
