"""Errors whose messages are written for users. They survive pickling, and so the trip between processes."""


class StartError(Exception):
    """The server cannot start. The message says why and what would help."""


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


class NotFound(ApiError):
    status = 404


class Unavailable(ApiError):
    """A stage is dead or not ready. The same request may succeed later."""

    status = 503
