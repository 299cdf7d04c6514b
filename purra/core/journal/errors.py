"""The errors for a journal that cannot be read, or acted on."""

from purra.core.values.errors import PurraError, describe, internal

# The codes of these errors. Each is about one Run, and says nothing about the others.
UNREADABLE = frozenset({"store_damaged", "run_too_new", "internal_error"})


def damaged(run_id: str, cause: str) -> PurraError:
    return PurraError(
        "store_damaged",
        f"The journal of Run {run_id} cannot be read: {cause}. Restore the store from a backup.",
    )


def damaged_by(run_id: str, error: BaseException) -> PurraError:
    """The error for a journal whose events decoded, but then caused this exception."""
    return damaged(run_id, f"its events do not fit: {describe(error):.200}")


def too_new(run_id: str, kind: str) -> PurraError:
    return PurraError(
        "run_too_new",
        f"Run {run_id} has an event of the kind {kind!r:.80}, which only a newer Purra knows. "
        "Upgrade Purra to read or drive it.",
    )


class reporting_faults:  # a class, since that is quicker than a generator, and each commit uses it
    """A context manager that turns any exception in Purra's work on a Run into a `PurraError`.

    Purra never stores a number too large or data too deep, so those show a damaged journal.
    Anything else is a bug, and becomes `internal_error`.
    """

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, OverflowError | RecursionError):
            raise damaged_by(self._run_id, error) from error
        if isinstance(error, Exception) and not isinstance(error, PurraError):
            raise internal(self._run_id, error) from error
