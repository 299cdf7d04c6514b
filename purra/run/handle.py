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
    """A handle on one Run: read its events, wait for its result, and send it decisions.

    Get one from `submit`, `resume` or `Run.open`, and keep its `id` to find the Run again.
    Cancelling a task that awaits the handle does not stop the Run; `cancel` does.

    A handle from `submit` or `resume` also executes the Run while you use the handle, if no other
    process is doing so.

    The decisions are `approve`, `reject`, `answer`, `resolve` and `reconcile`. Each takes the
    `call_id` of a `Pending` item, records `by` as who decided, and is stored when it returns.
    Repeating a decision does nothing, and contradicting one raises `already_decided`. They raise
    `unknown_call`, `not_pending` or `run_ended` if the call is not waiting for that decision.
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
        """Return a handle on a stored Run, without needing its Agent. Raises `unknown_run`.

        The handle never calls a model or a tool. It records your decisions, and a worker then
        continues the Run.
        """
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
        """Yield the Run's stored events, and then new ones as they happen, until the Run ends.

        To reconnect, pass the `seq` of the last event that you saw as `after`. `follow=False` stops
        after the stored events. `private=True` includes events that end users should not see.
        """
        check_count("after", after)
        async with aclosing(self._own.batches(after, private, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def result(self) -> RunResult[Output]:
        """Wait until the Run ends, and return its result. Raises `RunFailed` or `RunCanceled`.

        It keeps waiting while the Run needs a decision, such as an approval. `wait` does not.
        """
        return await self._own.result()

    async def wait(self) -> RunSnapshot[Output]:
        """Wait until the Run ends or needs a decision from you, and return its snapshot.

        A failed Run does not raise here: see `snapshot.error`. This keeps waiting while the Run is
        asleep, queued or scheduled.
        """
        return await self._own.wait()

    async def snapshot(self) -> RunSnapshot[Output]:
        """Return the Run's current state, without waiting for it to change."""
        return await self._own.snapshot()

    async def requests(self) -> list[ModelRequest]:
        """Return each request that was sent to the model so far, in order.

        A sub-agent's requests are on its own handle. Text from a deleted Run is replaced by a note.
        """
        sent = requests_of(await recordings.load(self._root.repository, self._root.id))
        return [it.request for it in sent if it.run_id == self.id]

    async def cancel(self, *, by: str | None = None) -> None:
        """Cancel the Run. This does nothing if the Run has already ended.

        The cancellation is stored when this returns. The Run has also ended by then, unless another
        process or Agent is running it, or a write is in progress. A write gets
        `Limits.stop_grace_s` to finish. Call `wait` to be sure of the end.
        """
        await self._stop(RunStopping("canceled", by=_text("by", by)))

    async def approve(
        self, call_id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Approve a tool call that is waiting for approval.

        `arguments` replaces all of the call's arguments, which are then validated and reviewed
        again. Raises `approval_expired` if the time for approval has passed.
        """
        await self._root.command(partial(self._by(by).approve, call_id, arguments))

    async def reject(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Reject a tool call that is waiting for approval.

        The model is told the `reason`, and the Run continues.
        """
        reason, by = _text("reason", reason) or "", _text("by", by)
        await self._root.command(partial(commands.reject, call_id=call_id, reason=reason, by=by))

    async def answer(self, call_id: str, value: object, *, by: str | None = None) -> None:
        """Answer a question from `ask_user`. The model reads `value` as the tool's result."""
        await self._root.command(partial(self._by(by).answer, call_id, value))

    async def resolve(
        self,
        call_id: str,
        result: object = None,
        *,
        error: str | None = None,
        by: str | None = None,
    ) -> None:
        """Give the result of a call whose tool has returned `Later`, or is about to.

        Pass either a `result` or an `error`. Like a `ToolError`, an `error` says that the call
        failed and had no effect.
        """
        if _text("error", error) is not None and result is not None:
            raise invalid("resolve takes a result or an error, not both.")
        await self._root.command(partial(self._by(by).resolve, call_id, result, error))

    async def reconcile(
        self, call_id: str, outcome: Happened | NotHappened, *, by: str | None = None
    ) -> None:
        """Say whether an uncertain write took effect, once you have checked.

        A write is uncertain if it crashed, timed out or raised an unexpected exception. With
        `Happened(result)` the Run continues with that result. With `NotHappened()` the tool runs
        again.
        """
        if not isinstance(outcome, Happened | NotHappened):
            raise invalid(f"outcome must be Happened(result) or NotHappened(), not {outcome!r}.")
        await self._root.command(partial(self._by(by).reconcile, call_id, outcome))

    async def steer(self, input: Input, *, key: str | None = None, by: str | None = None) -> None:
        """Send a user's message to an unfinished Run. The model reads it at its next call.

        The message is stored when this returns. `key` is an idempotency key: repeating it does
        nothing. Raises `run_ended` if the Run is stopping or has ended.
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
