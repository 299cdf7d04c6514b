"""Turns an error into a status and a coded body, with only as much of its message as may leave."""

import logging
from http import HTTPStatus

from msgspec import Struct
from starlette.exceptions import HTTPException

from purra.core.journal.public_events import RunFailed
from purra.core.values.errors import PurraError

_log = logging.getLogger("purra")

STATUSES = {
    "invalid_argument": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_run": 404,
    "unknown_call": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "run_conflict": 409,
    "session_busy": 409,
    "session_conflict": 409,
    "config_mismatch": 409,
    "not_pending": 409,
    "already_decided": 409,
    "approval_expired": 409,
    "run_ended": 409,
    "limit_exceeded": 413,
    "unsupported_media_type": 415,
    "input_refused": 422,
    "capability_missing": 422,
    "storage_failed": 503,
    "closed": 503,
    "run_too_new": 503,
}

# Purra's own messages for these name stored sessions, Python arguments or the Agent's settings.
_MESSAGES = {
    "unknown_run": "There is no such Run.",
    "run_conflict": "That key has been used for another request. Use a new one.",
    "session_busy": "The session has a Run that has not ended. Wait for it, or send if_busy.",
    "session_conflict": "The session began with other settings. Name a new one.",
    "config_mismatch": "The Run began under another version of the agent, which must take this.",
    "limit_exceeded": "It is too large, or too many messages are waiting. Send less, or wait.",
    "capability_missing": "The agent takes no images or documents of this kind.",
}
# The host may need to change a setting, so the log gets their own messages.
_LOGGED = {"config_mismatch", "limit_exceeded", "capability_missing"}
_HTTP_CODES = {it.value: it.name.lower() for it in HTTPStatus} | {413: "limit_exceeded"}


class Problem(Struct, frozen=True):
    """An error. Programs should match on `code`, which is stable."""

    code: str
    message: str


def describe(error: PurraError) -> tuple[int, Problem]:
    """The status and the body. What is not the caller's fault is told to the log alone."""
    status = STATUSES.get(error.code, 500)
    if status >= 500 or error.code in _LOGGED:
        _log.warning("A web request failed with %s: %s", error.code, error)
    if status >= 500:
        return status, failure(error.code)
    if _quotes_a_crash(error):
        _log.warning("A web request's values could not be checked", exc_info=error.__context__)
        return status, Problem(error.code, "Those values could not be checked. Try others.")
    return status, Problem(error.code, _MESSAGES.get(error.code, error.message))


def failure(code: str = "internal_error") -> Problem:
    return Problem(code, "The service failed. Try again later.")


def describe_http(error: HTTPException) -> Problem:
    """The body for an error from the router, from reading a body, or from `authorize`."""
    return Problem(_HTTP_CODES.get(error.status_code, "http_error"), str(error.detail))


def describe_ending(ending: RunFailed) -> Problem:
    """A failure's own message may name the provider's address, a setting or a stored session."""
    return Problem(ending.code, f"The Run failed with {ending.code}.")


def _quotes_a_crash(error: PurraError) -> bool:
    """A validator of a tool's types gives its reason as a ValueError. Any other is private."""
    is_reason = isinstance(error.__context__, ValueError | PurraError | None)
    return error.code == "invalid_argument" and not is_reason
