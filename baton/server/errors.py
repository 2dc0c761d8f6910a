"""Every failure leaves as OpenAI's error body."""

import logging
import math
import tempfile
from http import HTTPStatus
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from baton.errors import ApiError, Interrupted, Overloaded, Unavailable
from baton.folders import is_disk_full
from baton.server.pipelines.context import CURRENT

logger = logging.getLogger(__name__)

TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
# The seed decides everything, so a fault would only happen again. What a lost replica interrupted has had its retries.
HEADERS = {429: {"retry-after": "5"}, 500: {"x-should-retry": "false"}, 503: {"retry-after": "5"}}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """An error's status and body. It becomes the request's outcome; a fault of our own is logged, and not told."""
    if isinstance(error, HTTPException):
        status, error = error.status_code, ApiError(error.detail)
        error.status = status
    elif is_disk_full(error):
        message = f"The server's temporary folder {tempfile.gettempdir()} is full. Try again later, or send less."
        error = Unavailable(message, code="disk_full")
    elif not isinstance(error, ApiError):
        logger.error("A request failed", exc_info=error)
        error = ApiError("The server failed on this request. Its log has the cause.")
    status, request = error.status, CURRENT.get(None)
    if request:
        request.failure = error
    return status, {"error": body_of(error) | ({"code": status} if request and request.is_omni else {})}


def body_of(error: ApiError) -> dict[str, Any]:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def code_of(error: ApiError) -> str:
    """An error's name in logs and metrics: its code, or else the name of its status."""
    return error.code or HTTPStatus(error.status).name.lower()


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    if isinstance(error, HTTPException) and error.headers:
        return JSONResponse(body, status, error.headers)
    if isinstance(error, Overloaded) and error.retry_seconds is not None:
        return JSONResponse(body, status, {"retry-after": str(max(1, math.ceil(error.retry_seconds)))})
    return JSONResponse(body, status, HEADERS.get(500 if isinstance(error, Interrupted) else status))
