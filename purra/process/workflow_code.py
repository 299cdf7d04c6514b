"""Tells whether the code that is running belongs to a workflow's function."""

from contextvars import ContextVar

from purra.core.values.errors import invalid

# The function's tasks inherit it. Its steps and tools run in the driver's context, and so do not.
is_running: ContextVar[bool] = ContextVar("purra workflow", default=False)


def refuse(what: str, instead: str) -> None:
    """Raise if it does, since each replay would do this again."""
    if is_running.get():
        raise invalid(f"A workflow's function must not {what} itself. Use {instead}.")
