"""Every error that Purra raises. `docs/errors.md` lists the codes."""

from typing import Any

from purra.core.values.pending import Pending


class PurraError(Exception):
    """The base of our errors. Programs should match on `code`, which is stable."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ with `args`, which fits none of our signatures.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ModelError(PurraError):
    """A model call failed. The engine tries a `retryable` one again, after `retry_after` s."""

    # Set by our gateways if the provider may have worked on the request, and did not refuse it.
    _may_be_billed = False

    def __init__(
        self, code: str, message: str, *, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(code, message)
        self.retryable = retryable
        self.retry_after = retry_after


class ToolError(PurraError):
    """Raised by a tool to say: it failed, and nothing happened. The model reads the message."""

    def __init__(self, message: str) -> None:
        super().__init__("tool_error", message)


class Refused(PurraError):
    """Raised by the hook `on_input` or `on_output`. The caller, or the model, is told `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__("input_refused", str(reason))


class RunFailed(PurraError):
    """The Run failed. `code` is that of the cause; `pending` is what it could not wait for."""

    def __init__(self, code: str, message: str, *, pending: Pending | None = None) -> None:
        super().__init__(code, message)
        self.pending = pending


class RunCanceled(PurraError):
    """The Run was canceled."""

    def __init__(self, message: str = "The Run was canceled.") -> None:
        super().__init__("canceled", message)


def invalid(message: str) -> PurraError:
    """The error for an argument that the caller must correct."""
    return PurraError("invalid_argument", message)


def internal(run_id: str, error: BaseException) -> PurraError:
    """The error for an exception in Purra's own code."""
    return PurraError(
        "internal_error",
        f"A fault in Purra stopped it from handling Run {run_id}: {describe(error):.200}. "
        "Committed events are safe. Please report it, with the traceback.",
    )


def describe(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")


def causes(error: BaseException | None) -> list[BaseException]:
    """An exception, and each one that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is it for it in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def message_of(error: BaseException) -> str:
    """`str(error)`, or an empty string if a broken `__str__` raises."""
    try:
        return str(error)
    except Exception:
        return ""
