"""Converts the exceptions of httpx and httpx2 to one `NetworkError`.

The two libraries have the same API but separate classes. Neither is imported here: an object can
only belong to a library that is already loaded.
"""

import ssl
import sys
from enum import Enum, auto

from purra.core.values.errors import causes, message_of


class Failure(Enum):
    """How a request failed, and so whether the server may have acted on it."""

    MISCONFIGURED = auto()  # nothing was sent, and a retry would fail in the same way
    CONNECT_FAILED = auto()  # nothing was sent
    CONNECT_TIMEOUT = auto()  # nothing was sent
    IDLE_TIMEOUT = auto()  # the request may have arrived
    DISCONNECTED = auto()  # the request may have arrived, but no response did
    BODY_CUT = auto()  # the response had begun


class NetworkError(Exception):
    """A request failed below the level of HTTP statuses. `reason` may contain credentials."""

    def __init__(self, kind: Failure, reason: str = "") -> None:
        super().__init__(kind)
        self.kind = kind
        self.reason = reason


def is_httpx(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of one of the named classes, in httpx or httpx2."""
    return any(
        isinstance(value, getattr(sys.modules.get(library), name, ()))
        for library in ("httpx", "httpx2")
        for name in class_names
    )


def to_network_error(error: Exception, *, in_body: bool) -> NetworkError | None:
    """Classify an exception from a client. Return None if it is not a network failure."""
    # httpx lets a TLS alert escape unwrapped, as when the server refuses a client certificate.
    if not (is_httpx(error, "RequestError", "InvalidURL") or isinstance(error, ssl.SSLError)):
        return None
    if is_httpx(error, "ConnectTimeout"):
        return NetworkError(Failure.CONNECT_TIMEOUT)
    if is_httpx(error, "PoolTimeout"):
        return NetworkError(Failure.CONNECT_FAILED, "every connection of http_client stayed busy")
    if is_httpx(error, "TimeoutException"):
        return NetworkError(Failure.IDLE_TIMEOUT)
    if in_body:
        return NetworkError(Failure.BODY_CUT, _reason(error))
    if is_httpx(error, "InvalidURL"):
        # Its text may quote the URL, and so a credential.
        return NetworkError(Failure.CONNECT_FAILED, "the address is not valid")
    if is_httpx(error, "ConnectError", "ProxyError"):
        return NetworkError(Failure.CONNECT_FAILED, _reason(error))
    return NetworkError(Failure.DISCONNECTED, _reason(error))


def _reason(error: Exception) -> str:
    """Prefer the operating system's message: the libraries' own is often empty or generic."""
    for cause in causes(error) if is_httpx(error, "NetworkError") else ():
        if isinstance(cause, ExceptionGroup):  # one failure for each address of the host
            cause = cause.exceptions[0]
        if isinstance(cause, ssl.SSLWantReadError):  # a normal step in reading, not a failure
            break
        if isinstance(cause, OSError) and cause.errno:
            return str(cause)
    return message_of(error) or "the connection was lost"
