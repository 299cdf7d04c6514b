"""The errors of calls to openYuanrong."""

from contextlib import suppress

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import Failure, NetworkError

_EXCERPT_CHARS = 2000
# How `ar serve` begins its refusal of code that it cannot import. The platform imports none.
IMPORT_FAILED = "import_failed: "


class FaasError(PurraError):
    """`FaasClient` raises this when a request fails.

    `status` is the HTTP status. It, `platform_code` and `trace_id` are None unless the server sent
    them.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        status: int | None = None,
        platform_code: int | None = None,
        trace_id: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.status = status
        self.platform_code = platform_code
        self.trace_id = trace_id


def refusal(endpoint: Endpoint, status: int, body: bytes) -> FaasError:
    """Convert the server's error report, which may be a frame, JSON or text, to a FaasError."""
    text = body.decode(errors="replace")
    if text.startswith("data: "):
        text = text.removeprefix("data: ").partition("\n\ndata: ")[0]
    report: dict[str, object] = {}
    with suppress(ValueError):
        report = value if isinstance(value := jsontext.decode(text), dict) else {}
    code, trace_id = report.get("code"), report.get("trace_id")
    code = code if isinstance(code, int) else None
    trace_id = excerpt(endpoint, trace_id) if isinstance(trace_id, str) else None
    facts = {"HTTP": None if status == 200 else status, "code": code, "trace": trace_id}
    named = ", ".join(f"{name} {fact}" for name, fact in facts.items() if fact is not None)
    reason = excerpt(endpoint, str(report.get("message") or report.get("error") or text))
    if code == 4001 and reason.startswith(IMPORT_FAILED):
        message = reason.removeprefix(IMPORT_FAILED)
        return FaasError("import_failed", message, status=status, platform_code=code)
    message = f"The server reported a failure ({named}): {reason.rstrip('.') or 'no reason given'}."
    if status == 401:
        message += " Put a valid token in YR_JWT_TOKEN."
    return FaasError(
        "platform_error", message, status=status, platform_code=code, trace_id=trace_id
    )


def advise(error: FaasError, advice: str) -> None:
    error.message += advice
    error.args = (error.message,)


def not_found(name: str, refused: FaasError | None = None) -> FaasError:
    return FaasError(
        "function_not_found",
        f"The server has no function {name!r:.300}. `ar functions list` shows those that it has.",
        status=refused.status if refused else None,
        platform_code=refused.platform_code if refused else None,
    )


def invalid_reply(endpoint: Endpoint, status: int, expected: str, body: bytes) -> FaasError:
    """The error for a reply that is not in the format that `expected` names."""
    return FaasError(
        "invalid_reply",
        f"The reply from {endpoint} is not {expected}. Check the server's address. "
        f"It sent: {excerpt(endpoint, body.decode(errors='replace')) or 'nothing'}",
        status=status,
    )


def reply_cut(endpoint: Endpoint, reason: str) -> FaasError:
    """The error for a request that was sent, and whose reply did not arrive in full."""
    return FaasError(
        "reply_cut",
        f"The reply from {endpoint} broke off: {reason}. "
        "The request may have taken effect, so it was not repeated.",
    )


def network_error(endpoint: Endpoint, error: NetworkError) -> FaasError:
    """Convert a network error to a FaasError, whose code says if the request may have arrived."""
    reason = excerpt(endpoint, error.reason).rstrip(".")
    match error.kind:
        case Failure.MISCONFIGURED:
            return FaasError("server_unreachable", error.reason)
        case Failure.IDLE_TIMEOUT:
            return FaasError(
                "server_timeout",
                f"{endpoint} was silent for {endpoint.idle_timeout_s:g} s. The request may have "
                "taken effect, so it was not repeated. If the function is that slow, raise the "
                "idle timeout.",
            )
        case Failure.DISCONNECTED | Failure.BODY_CUT:
            return reply_cut(endpoint, reason)
        case Failure.CONNECT_TIMEOUT:
            reason = f"no answer within {endpoint.connect_timeout_s:g} s"
    return FaasError(
        "server_unreachable",
        f"No connection to {endpoint}: {reason}. "
        "Check the address, and that the server is running.",
    )


def excerpt(endpoint: Endpoint, text: str) -> str:
    """The start of a server's text, without credentials, for a message."""
    # Redacted first, or the cut could leave half a token.
    return endpoint.redact(text).strip()[:_EXCERPT_CHARS]
