"""How a call to the platform fails."""

from contextlib import suppress

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.models.http.endpoint import Endpoint

_QUOTED_CHARS = 2000


class FaasError(PurraError):
    """A call failed. The HTTP `status` and the platform's own code are there when it sent them."""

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
    """The error that `body` reports, be it a frame, JSON or text."""
    text = body.decode(errors="replace")
    if text.startswith("data: "):
        text = text.removeprefix("data: ").partition("\n\ndata: ")[0]
    report: dict[str, object] = {}
    with suppress(ValueError):
        report = value if isinstance(value := jsontext.decode(text), dict) else {}
    code, trace_id = report.get("code"), report.get("trace_id")
    code = code if isinstance(code, int) else None
    trace_id = quoted(endpoint, trace_id) if isinstance(trace_id, str) else None
    facts = {"HTTP": None if status == 200 else status, "code": code, "trace": trace_id}
    named = ", ".join(f"{name} {fact}" for name, fact in facts.items() if fact is not None)
    said = quoted(endpoint, str(report.get("message") or report.get("error") or text))
    message = f"The server reported a failure ({named}): {said.rstrip('.') or 'no reason given'}."
    if status == 401:
        message += " Put a valid token in YR_JWT_TOKEN."
    return FaasError(
        "platform_error", message, status=status, platform_code=code, trace_id=trace_id
    )


def invalid_reply(endpoint: Endpoint, status: int, expected: str, body: bytes) -> FaasError:
    return FaasError(
        "invalid_reply",
        f"The reply from {endpoint} is not {expected}. Check the server's address. "
        f"It sent: {quoted(endpoint, body.decode(errors='replace')) or 'nothing'}",
        status=status,
    )


def cut(endpoint: Endpoint, cause: str) -> FaasError:
    return FaasError(
        "reply_cut",
        f"The reply from {endpoint} broke off: {cause}. "
        "The request may have taken effect, so it was not repeated.",
    )


def network_failure(error: Exception, endpoint: Endpoint, *, answering: bool) -> FaasError:
    import httpcore2

    cause = quoted(endpoint, str(error) or "the connection was lost").rstrip(".")
    if isinstance(error, httpcore2.ConnectTimeout):
        cause = f"no answer within {endpoint.connect_timeout_s:g} s"
    elif isinstance(error, httpcore2.TimeoutException):
        return FaasError(
            "server_timeout",
            f"{endpoint} was silent for {endpoint.idle_timeout_s:g} s. The request may have taken "
            "effect, so it was not repeated. If the function is that slow, raise the idle timeout.",
        )
    elif answering or not isinstance(error, httpcore2.ConnectError | httpcore2.ProxyError):
        return cut(endpoint, cause)
    return FaasError(
        "server_unreachable",
        f"No connection to {endpoint}: {cause}. Check the address, and that the server is running.",
    )


def quoted(endpoint: Endpoint, text: str) -> str:
    # Redacted first, or the cut could leave half a token.
    return endpoint.redact(text).strip()[:_QUOTED_CHARS]
