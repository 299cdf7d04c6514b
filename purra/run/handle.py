"""The public methods of a Run. `root.py` and `child.py` do the work behind them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Generic

from purra.core.journal.events import Event
from purra.core.journal.private_events import RunStopping
from purra.core.machine import commands
from purra.core.machine.recording import requests_of
from purra.core.machine.submission import Input
from purra.core.values.checks import check_count, check_name
from purra.core.values.errors import PurraError, invalid
from purra.core.values.model import ModelRequest
from purra.core.values.snapshot import Happened, NotHappened, RunResult, RunSnapshot
from purra.core.values.typevars import Output
from purra.engine import recordings
from purra.repositories.protocol import RunRepository
from purra.run.child import ChildHandle
from purra.run.host_commands import HostCommand
from purra.run.root import RootHandle


class Run(Generic[Output]):
    """Get one from `Agent.submit`, `Agent.resume` or `Run.open`. The constructor is private.

    A handle from `submit` or `resume` also drives its Run whenever that can move and has no live
    owner, as long as the handle is awaited, followed or given commands. Cancelling a task that
    awaits any method leaves the Run going.
    """

    def __init__(self, _root: RootHandle, _child_id: str | None = None, /) -> None:
        # Commands always go to the root, which has the journal. Reads are for this Run alone.
        self._root = _root
        self._own = ChildHandle(_root, _child_id) if _child_id else _root
        self.id = self._own.id

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @staticmethod
    async def open(repository: RunRepository, run_id: str) -> "Run[Any]":
        """A handle that needs no agent code. It never calls a model or a tool."""
        try:
            await repository.head(run_id)
        except PurraError as error:
            # A child's id is its root's id, a dot, and the id of the call that started it.
            root = RootHandle(repository, str(run_id).rpartition(".")[0])
            has_root = error.code == "unknown_run" and await repository.read(root.id, 0)
            if has_root and run_id in (await root.load()).runs:
                return Run(root, run_id)
            raise
        return Run(RootHandle(repository, run_id))

    async def events(
        self, *, after: int = 0, private: bool = False, follow: bool = True
    ) -> AsyncGenerator[Event, None]:
        """The committed events with a `seq` above `after`; with `follow`, up to the Run's end."""
        check_count("after", after)
        async with aclosing(self._own.batches(after, private, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def result(self) -> RunResult[Output]:
        """Wait for the end, through any wait for the host. Raises `RunFailed` or `RunCanceled`."""
        return await self._own.result()

    async def wait(self) -> RunSnapshot[Output]:
        """Wait until the Run has ended, or can only wait for the host."""
        return await self._own.wait()

    async def snapshot(self) -> RunSnapshot[Output]:
        return await self._own.snapshot()

    async def requests(self) -> list[ModelRequest]:
        """What its model has been sent so far, in order. A child's requests are on its own handle.

        Text that a deletion has erased is replaced by a note that says so.
        """
        sent = requests_of(await recordings.load(self._root.repository, self._root.id))
        return [it.request for it in sent if it.run_id == self.id]

    async def cancel(self, *, by: str | None = None) -> None:
        """Stop the Run; it does nothing to one that has ended. It is durable on return.

        If the Run is driven by this handle's Agent or by nobody, it has also ended by then, unless
        a write is in flight: that is given `Limits.stop_grace_s` to finish, which `wait` waits for.
        """
        await self._stop(RunStopping("canceled", by=_text("by", by)))

    async def approve(
        self, call_id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Let one call run: as `approval.requested` showed it, or with these `arguments` instead.

        They replace its own whole, and are reviewed again. Too late, it raises `approval_expired`.
        """
        await self._root.command(partial(self._by(by).approve, call_id, arguments))

    async def reject(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse one call. The model is told, with the `reason`, and the Run goes on."""
        reason, by = _text("reason", reason) or "", _text("by", by)
        await self._root.command(partial(commands.reject, call_id=call_id, reason=reason, by=by))

    async def answer(self, call_id: str, value: object, *, by: str | None = None) -> None:
        """Answer a question from `ask_user`. The model reads `value` as a tool's result."""
        await self._root.command(partial(self._by(by).answer, call_id, value))

    async def resolve(
        self,
        call_id: str,
        result: object = None,
        *,
        error: str | None = None,
        by: str | None = None,
    ) -> None:
        """Settle a call whose tool has returned `Later`, or is about to.

        An `error` means what a `ToolError` does: it failed, and nothing happened.
        """
        if _text("error", error) is not None and result is not None:
            raise invalid("resolve takes a result or an error, not both.")
        await self._root.command(partial(self._by(by).resolve, call_id, result, error))

    async def reconcile(
        self, call_id: str, outcome: Happened | NotHappened, *, by: str | None = None
    ) -> None:
        """Say what became of an uncertain write. After `NotHappened()` it runs again."""
        if not isinstance(outcome, Happened | NotHappened):
            raise invalid(f"outcome must be Happened(result) or NotHappened(), not {outcome!r}.")
        await self._root.command(partial(self._by(by).reconcile, call_id, outcome))

    async def steer(self, input: Input, *, key: str | None = None, by: str | None = None) -> None:
        """Add a user's message, which the model reads at its next call. It is durable on return.

        A repeated `key` does nothing. Raises `run_ended` if the Run can no longer read it.
        """
        if key is not None:
            check_name("key", key)
        await self._root.steer(partial(self._by(by).steer, self.id, input, key))

    def _by(self, by: str | None) -> HostCommand:
        return HostCommand(self._root.runtime, _text("by", by))

    async def _stop(self, event: RunStopping) -> None:
        await self._root.stop(partial(commands.stop, run_id=self.id, event=event))


def _text(name: str, value: str | None) -> str | None:
    if value is None or type(value) is str:
        return value
    raise invalid(f"{name} must be a string, not {value!r}.")
