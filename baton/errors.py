"""Errors whose messages are written for users. They survive pickling, and so the trip between processes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class StartError(Exception):
    """The server cannot start. The message says why and what would help."""


class NoRoom(StartError):
    """The models need more memory than there is."""

    def __init__(self, message: str, quantization: str | None = None) -> None:
        """`quantization` names an 8-bit format in which the models would fit, if there is one."""
        super().__init__(message)
        self.quantization = quantization


class ClusterLost(StartError):
    """Ray has stopped under a running server, and would not answer."""


class ApiError(Exception):
    """A request failed in a way that its client may be told about."""

    status = 500

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.code = message, param, code


class BadRequest(ApiError):
    status = 400


class Unauthorized(ApiError):
    status = 401


class Forbidden(ApiError):
    status = 403


class NotFound(ApiError):
    status = 404


class TimedOut(ApiError):
    """The client did not send its request in time."""

    status = 408


class TooLarge(ApiError):
    status = 413


class UnknownEncoding(ApiError):
    status = 415


class Overloaded(ApiError):
    status = 429

    def __init__(self, message: str, code: str = "overloaded", retry_seconds: float | None = None) -> None:
        """`retry_seconds` is how long the client should wait, if that is known."""
        super().__init__(message, code=code)
        self.retry_seconds = retry_seconds


class DeadlineExceeded(ApiError):
    """The request's deadline passed without progress."""

    status = 504


class Unavailable(ApiError):
    """A stage is dead or not ready. The same request may succeed later."""

    status = 503


class Interrupted(Unavailable):
    """A replica failed while it had the request, which was not at fault as far as anyone can tell."""

    def __init__(self, message: str, param: str | None = None, code: str | None = "stage_unavailable") -> None:
        super().__init__(message, param, code)


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Has the block's errors name fields as the client knows them, where one route passes them on under other names."""
    try:
        yield
    except ApiError as error:
        if not (name := names.get(error.param or "")):
            raise
        error.message, error.param = re.sub(rf"^{error.param}(\.[\w.]+)?\b", name, error.message), name
        raise


def not_finite(result: str) -> ApiError:
    return ApiError(f"The model produced numbers that are not finite, so there is no {result}.")


def first_of(items: list[str]) -> str:
    """The first of some problems, and how many others there are."""
    return f"{items[0]} (and {len(items) - 1} more)" if len(items) > 1 else items[0]
