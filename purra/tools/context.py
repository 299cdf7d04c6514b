"""`ToolContext`: what a tool is told about the current call."""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from hashlib import sha256
from typing import Any, Generic

from purra.core.values.typevars import Deps


class ToolContext(Generic[Deps]):
    """Tells a tool about the current call. Build one yourself to call a tool in a test.

    A tool gets one if its first parameter has this type, or is an unannotated `ctx`. `deps` comes
    from the Agent, or from the `setup` hook.
    """

    __slots__ = ("_first_run_id", "_report", "_scope", "call_id", "deps", "run_id")

    def __init__(
        self, *, run_id: str = "run", call_id: str = "call", scope: Any = None, deps: Any = None
    ) -> None:
        self.run_id = run_id
        self.call_id = call_id
        self.deps: Deps = deps
        self._scope = scope
        self._first_run_id: str | None = None
        self._report: Callable[[str, float | None], Awaitable[None]] | None = None

    @property
    def scope(self) -> Any:
        """A copy of the `scope` that was given to `submit`. Changes to it are not stored."""
        return deepcopy(self._scope)

    @property
    def idempotency_key(self) -> str:
        """A key to pass to the service that the tool calls, so that it can ignore duplicates.

        It is 32 hex digits, unique to this call, and the same in each attempt, even in a retry.
        """
        run_id = self._first_run_id or self.run_id
        return sha256(f"{run_id}\n{self.call_id}".encode()).hexdigest()[:32]

    async def progress(self, message: str, *, fraction: float | None = None) -> None:
        """Publish a `tool.progress` event. `fraction` is how much of the work is done.

        In a plain function, write `asyncio.run(ctx.progress(...))`.
        """
        if self._report:
            await self._report(str(message), None if fraction is None else float(fraction))
