"""Converts a failed call to a `ModelError`: its code, its message, and whether to retry."""

import html
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from purra.core.values import jsontext
from purra.core.values.errors import ModelError
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import Failure, NetworkError
from purra.models.http.overflow import is_overflow
from purra.models.http.response import MAX_ERROR_BYTES

_MAX_MESSAGE_CHARS = 500
_MAX_MATCHED_CHARS = 4000

# Providers have no common error code for these cases, so we match the text of the message.
# The server could not use what the model wrote. Another sample may well be sound.
_BAD_GENERATION = (
    r"tool_use_failed|json_validate_failed|output_parse_failed|failed_generation"
    r"|malformed_(function_call|tool_use|model_output)|tool call validation failed"
    r"|invalid.tool.generation|model (produced|generated) (an? )?(invalid|malformed|unpars)"
    r"|pars(e|ing) (the )?(model('s)? (output|response)|generated)"
)
_NO_CREDIT = (
    r"insufficient[ _](quota|balance|credit|funds)|billing_|credit balance is too low"
    r"|spend_limit_reached|reached your specified (workspace )?api usage limits"
)
_BAD_KEY = r"invalid_api_key|(invalid|incorrect) api key|api key not valid|pass a valid api key"
_NO_MODEL = (
    r"model_not_found|deploymentnotfound|(unknown|invalid|no such) model\b|not a valid model"
    r"|\bmodels?\b[ :/]*(\S+ )?(is |was |does )?not (found|exist)"
)

# An error inside a stream often has a name and no status.
_STATUS_BY_NAME = (
    (r"rate_?limit|too_?many_?requests|resource_exhausted", 429),
    (r"authentication|permission|unauthori[sz]ed|forbidden", 401),
    (r"not_?found", 404),
    (r"invalid|bad_?request|validation|content_filter|_policy|too_large|image|residency", 400),
)

# A proxy gave up on the model's server, or lost it, perhaps after passing the request on.
_CUT_OFF_STATUSES = (408, 502, 504, 520, 524)
_MAY_HAVE_ARRIVED = (Failure.IDLE_TIMEOUT, Failure.DISCONNECTED, Failure.BODY_CUT)
_NO_CAPACITY = r"overloaded|unavailable|(at|over|no) capacity"

_REMEDIES = {
    "authentication_failed": "Check the API key, and that it may use this model.",
    "model_not_found": "Check the model's name.",
    "rate_limited": "Try again later, or send fewer requests at once.",
    "quota_exceeded": "Check the account's credit and spending limit.",
    "context_exceeded": "Send less, or use a model with a larger context window.",
    "invalid_request": "Check base_url and the gateway's options.",
    "model_timeout": "Try again later.",
    "provider_error": "If this lasts, check the provider's status or the server's log.",
}
_USE_RESPONSES = "Use the OpenAIResponses gateway (openai-responses:MODEL)"


class ErrorInStream(Exception):
    """The server reported an error inside a 2xx reply. `report` is its text, not yet redacted."""

    def __init__(self, report: str) -> None:
        super().__init__()
        self.report = report


class Refusal(Exception):
    """An error from the server, as `error` for the caller and as the gateway reads it.

    `cause` is the code that it would have over HTTP. `explanation` is the provider's own words, in
    lower case and not redacted. `about_limit` is the same with the name of the field at fault, and
    is empty if a lower generation limit cannot be the cure.
    """

    def __init__(self, error: ModelError, cause: str, parsed: "_ProviderError") -> None:
        super().__init__()
        self.error, self.cause, self.explanation = error, cause, parsed.text
        # A proxy may relay a refusal as a 500.
        curable = cause in ("invalid_request", "context_exceeded", "provider_error")
        # OpenAI counts the limit against the tokens per minute, and no wait cures one that is over.
        curable |= cause == "rate_limited" and "request too large" in parsed.text
        curable = curable and not parsed.is_bad_generation
        message = parsed.message[:_MAX_MATCHED_CHARS]
        self.about_limit = f"{parsed.param}: {message}" if curable else ""


@dataclass(frozen=True, slots=True)
class _ProviderError:
    """A parsed error body. `names` joins its codes and types, and `param` is the field at fault."""

    message: str
    names: str = ""
    status: int | None = None
    param: str = ""

    @property
    def text(self) -> str:
        return f"{self.names} {self.message[:_MAX_MATCHED_CHARS]}".lower()

    @property
    def is_bad_generation(self) -> bool:
        return re.search(_BAD_GENERATION, self.text) is not None


def http_refusal(
    endpoint: Endpoint, status: int, headers: Mapping[str, str], body: bytes
) -> Refusal:
    """Read a response whose status is not 2xx."""
    parsed = _parse(body.decode(errors="replace"))
    code, retryable = _classify(status, parsed)
    # Anthropic and OpenAI may say whether another try can help.
    if code != "quota_exceeded" and not parsed.is_bad_generation:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    said, remedy = _safe_message(parsed, endpoint), _remedy(code, parsed, endpoint)
    error = ModelError(
        code,
        f"{endpoint} answered {status}: {said} {remedy}",
        retryable=retryable,
        retry_after=_retry_after(headers) if retryable else None,
    )
    error._may_be_billed = status in _CUT_OFF_STATUSES or parsed.is_bad_generation
    return Refusal(error, code, parsed)


def stream_refusal(endpoint: Endpoint, report: str) -> Refusal:
    """Read an error that came inside a stream."""
    parsed = _parse(report)
    named = (status for name, status in _STATUS_BY_NAME if re.search(name, parsed.names))
    # The server had accepted the request, so an unknown kind of error counts as a server error.
    status = parsed.status or next(named, 500)
    code, retryable = _classify(status, parsed)
    said, remedy = _safe_message(parsed, endpoint), _remedy(code, parsed, endpoint)
    error = ModelError(
        code if code == "context_exceeded" else "provider_error",
        f"{endpoint} failed in its reply: {said} {remedy}",
        retryable=retryable,
    )
    error._may_be_billed = not _is_outright(code, status, parsed)
    return Refusal(error, code, parsed)


def network_error(endpoint: Endpoint, error: NetworkError) -> ModelError:
    """Convert a network error to a ModelError."""
    reason = endpoint.redact(error.reason)[:300].rstrip(".")
    match error.kind:
        case Failure.MISCONFIGURED:
            return ModelError("connection_failed", error.reason)
        case Failure.CONNECT_TIMEOUT:
            code = "connection_failed"
            message = (
                f"No connection to {endpoint} within {endpoint.connect_timeout_s:g} s. "
                "Check base_url and the network, or raise connect_timeout_s."
            )
        case Failure.IDLE_TIMEOUT:
            code = "model_timeout"
            message = (
                f"{endpoint} was silent for {endpoint.idle_timeout_s:g} s. "
                "If the model is that slow, raise idle_timeout_s."
            )
        case Failure.BODY_CUT:
            code = "truncated_stream"
            message = f"The reply from {endpoint} broke off: {reason}. Try again."
        case Failure.CONNECT_FAILED | Failure.DISCONNECTED:
            code = "connection_failed"
            message = (
                f"The connection to {endpoint} failed: {reason}. "
                "Check base_url, and that the server is running."
            )
    failure = ModelError(code, message, retryable=True)
    failure._may_be_billed = error.kind in _MAY_HAVE_ARRIVED
    return failure


def truncated_error(endpoint: Endpoint) -> ModelError:
    """The error for a body that ended cleanly, but before the model had finished."""
    return ModelError(
        "truncated_stream",
        f"The reply from {endpoint} ended before the model had finished. Try again.",
        retryable=True,
    )


def _is_outright(code: str, status: int, parsed: _ProviderError) -> bool:
    """Whether an error inside a stream is of a kind that comes before any work on the request."""
    if parsed.is_bad_generation or status in _CUT_OFF_STATUSES:
        return False
    if code == "provider_error":
        return status in (503, 529) or re.search(_NO_CAPACITY, parsed.text) is not None
    return "content_filter" not in parsed.names  # A filter may have stopped the model's output.


def _classify(status: int, parsed: _ProviderError) -> tuple[str, bool]:
    """Return the error's code, and whether it is retryable."""
    text, message = parsed.text, parsed.message[:_MAX_MATCHED_CHARS]
    if parsed.is_bad_generation:  # First, since it may quote the model, which can say anything.
        return "provider_error", True
    if status == 402 or re.search(_NO_CREDIT, text):
        return "quota_exceeded", False
    if status == 429:
        return "rate_limited", True
    # A 413 may be about bytes, or about Groq's tokens per minute. Compacting helps with those too.
    # With these statuses, "too many tokens" is far more likely to be about an allowance or load.
    strict = status in (401, 403, 407, 408) or status > 500
    if status == 413 or is_overflow(message, parsed.names, strict=strict):
        return "context_exceeded", False
    if status >= 500 or status == 409:
        return "provider_error", True
    if status == 408:
        return "model_timeout", True
    if status != 401 and (re.search(_NO_MODEL, text) or (status == 404 and "model" in text)):
        return "model_not_found", False
    if status in (401, 403, 407) or re.search(_BAD_KEY, text):
        return "authentication_failed", False
    return "invalid_request", False


def _remedy(code: str, parsed: _ProviderError, endpoint: Endpoint) -> str:
    text = parsed.text
    if parsed.is_bad_generation:
        return "The model's output was malformed. If this lasts, simplify the tools or the schema."
    if code in ("invalid_request", "model_not_found") and str(endpoint).endswith("/completions"):
        if _refuses_tools_with_reasoning(text):
            return f'{_USE_RESPONSES}, or pass reasoning_effort="none".'
        if re.search(r"v1/responses|responses (api|endpoint)", text):
            return f"{_USE_RESPONSES}."
    if code == "invalid_request" and "max_completion_tokens" in text:
        return "Check the token limit, and the gateway's token_limit_field."
    return _REMEDIES[code]


def _refuses_tools_with_reasoning(text: str) -> bool:
    parts = (
        r"\btools?\b|function call",
        r"\breasoning(_effort)?\b",
        r"(not|n't) (be )?(support|allow|availab|compatib|combin|used)|unsupported|incompatible"
        r"|\bnone\b",
    )
    return all(re.search(part, text) for part in parts)


def _parse(report: str, *, relayed: bool = False) -> _ProviderError:
    try:
        value: object = jsontext.decode(report)
    except ValueError:
        return _ProviderError(report)
    message, names, status = report, "", None
    for _ in range(5):  # Proxies wrap one another's errors.
        if isinstance(value, list) and value:
            if faults := _field_faults(value):
                return _ProviderError(faults, names, status)
            value = value[0]
        if isinstance(value, str) and value:
            message = value
        if not isinstance(value, dict):
            break
        for label in _labels(value):
            if re.fullmatch("[45][0-9][0-9]", label):
                status = int(label)
            else:
                names += f" {label}"
        inner = [value[key] for key in ("error", "message", "detail", "msg") if value.get(key)]
        if len(inner) > 1:  # A list of faults beside a message is added to it below.
            inner = [item for item in inner if not _field_faults(item)]
        if inner and all(isinstance(item, str) for item in inner):
            param = value["param"][:100] if isinstance(value.get("param"), str) else ""
            inner = [*_path_in(value), *inner]
            lists = (value.get(key) for key in ("details", "detail", "errors"))
            inner += filter(None, map(_field_faults, lists))
            # OpenRouter says "Provider returned error", with the real error in `metadata`.
            metadata = value.get("metadata")
            if not relayed and isinstance(metadata, dict) and (raw := metadata.get("raw")):
                text = raw if isinstance(raw, str) else jsontext.encode(raw).decode()
                cause = _parse(text, relayed=True)
                inner.append(cause.message)
                names, status = names + cause.names, status or cause.status
                param = param or cause.param
            return _ProviderError(": ".join(inner), names, status, param)
        value = inner[0] if inner else None
    return _ProviderError(message, names, status)


def _field_faults(faults: object) -> str:
    """A validator's list of faults, as one text. Empty if it is anything else."""
    said = []
    for fault in faults if isinstance(faults, list) else ():
        if not isinstance(fault, dict):
            continue
        words = fault.get("msg") or ("loc" in fault and fault.get("message"))
        if isinstance(words, str):
            said.append(": ".join([*_path_in(fault), words]))
    return "; ".join(said)


def _path_in(fault: dict[str, object]) -> list[str]:
    """Pydantic names the field only in `loc`, and says of it "Input should be ..."."""
    if not isinstance(path := fault.get("loc"), list):
        return []
    return [".".join(str(it) for it in path if isinstance(it, str | int))]


def _labels(error: dict[str, object]) -> list[str]:
    """The codes, types and statuses of one level of an error."""
    labels = [error.get(key) for key in ("code", "type", "status", "status_code", "error_type")]
    for key, name in ("details", "error_code"), ("metadata", "error_type"):
        if isinstance(nested := error.get(key), dict):
            labels.append(nested.get(name))
    return [str(label)[:100].lower() for label in labels if isinstance(label, str | int)]


def _safe_message(parsed: _ProviderError, endpoint: Endpoint) -> str:
    """The provider's message as one short line, without markup or credentials."""
    # Redacted before it is cut, or half a key could be left.
    text = endpoint.redact(parsed.message)[:MAX_ERROR_BYTES]
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|\Z)|<[^<>]*>", " ", text)
        text = endpoint.redact(html.unescape(text))
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(text) > _MAX_MESSAGE_CHARS:
        return f"{text[:_MAX_MESSAGE_CHARS]}…"
    return f"{text.rstrip('.')}." if text else "(no message)."


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    from email.utils import mktime_tz, parsedate_tz  # Slow to import, and seldom needed.

    with suppress(KeyError, ValueError, OverflowError):
        if date := parsedate_tz(headers["retry-after"]):
            return max(0.0, mktime_tz(date) - time.time())
    return None
