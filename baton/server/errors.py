"""Every failure leaves as OpenAI's error body."""

import logging
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from baton.errors import ApiError, Interrupted
from baton.server.pipelines.context import CURRENT

logger = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
# The seed decides everything, so a fault would only happen again. What a lost replica interrupted has had its retries.
HEADERS = {429: {"retry-after": "5"}, 500: {"x-should-retry": "false"}, 503: {"retry-after": "5"}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body, which become the request's outcome. A fault of our own is logged, not told."""
    if isinstance(error, HTTPException):
        status, error = error.status_code, ApiError(error.detail)
        error.status = status
    elif not isinstance(error, ApiError):
        logger.error("A request failed", exc_info=error)
        error = ApiError("The server failed on this request. Its log has the cause.")
    status = error.status
    if visit := CURRENT.get(None):
        visit.failure = error
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    own = (
        error.headers if isinstance(error, HTTPException) else HEADERS[500] if isinstance(error, Interrupted) else None
    )
    return JSONResponse(body, status, own or HEADERS.get(status))
