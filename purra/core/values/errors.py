"""Every error that Purra raises. `docs/errors.md` lists the codes."""

from typing import Any

from purra.core.values.pending import Pending


class PurraError(Exception):
    """The base class of Purra's errors.

    Match on `code`, which is stable and is listed in `docs/errors.md`. `message` is for people.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ with `args`, which fits none of our signatures.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ModelError(PurraError):
    """A gateway raises this when a model call fails.

    Purra retries the call if the error is `retryable`. `retry_after` is the number of seconds that
    the provider asked it to wait.
    """

    # Set by our gateways if the provider may have worked on the request, and did not refuse it.
    _may_be_billed = False

    def __init__(
        self, code: str, message: str, *, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(code, message)
        self.retryable = retryable
        self.retry_after = retry_after


class ToolError(PurraError):
    """Raise this in a tool to say that the call failed and had no effect.

    The model reads the message, and the Run continues. Any other exception from a write leaves it
    uncertain whether the write happened. In a workflow, a step that fails raises this.
    """

    def __init__(self, message: str) -> None:
        super().__init__("tool_error", message)


class Refused(PurraError):
    """Raise this in the hook `on_input` or `on_output`, to refuse an input or an answer.

    For an input, the caller gets the error `input_refused` with the `reason`. For an answer, the
    model is told the `reason`, and answers again.
    """

    def __init__(self, reason: str) -> None:
        super().__init__("input_refused", str(reason))


class RunFailed(PurraError):
    """`Run.result` and `Agent.invoke` raise this if the Run failed. `code` gives the cause.

    If `invoke` failed because it cannot wait for a decision, `pending` is what it needed.
    """

    def __init__(self, code: str, message: str, *, pending: Pending | None = None) -> None:
        super().__init__(code, message)
        self.pending = pending


class RunCanceled(PurraError):
    """`Run.result` raises this if the Run was canceled."""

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
