"""Turns a caller's decision into a command, and commits it once for each key."""

from functools import partial
from typing import Any

from msgspec import UNSET

from purra.core.journal.private_events import RunStopping
from purra.core.journal.public_events import Payload
from purra.core.machine import commands
from purra.core.machine.commands import Command
from purra.core.machine.state import Tree
from purra.core.values.config import digest
from purra.core.values.errors import PurraError
from purra.faas.requests import Decision
from purra.repositories.abilities import has_queues
from purra.repositories.protocol import RunRepository
from purra.run import Run
from purra.run.host_commands import HostCommand
from purra.runner import Runner

_BY = "caller"
_ENDS_OF_APPROVAL = "approval.resolved", "approval.expired"


class RequestKey:
    """The key of a request that starts no Run. Its session remembers which Run it went to.

    The store records it in the commit that the request makes, so that two cannot both be taken.
    """

    def __init__(self, repository: RunRepository, session: str | None, key: str | None) -> None:
        self._repository, self._session = repository, session
        # Not the key itself, which `submit` would take for that of one of its own messages.
        self._key = digest(["request", key]) if key and session else None

    @property
    def is_kept(self) -> bool:
        """False if there is a key, and the store cannot remember it."""
        return self._key is None or has_queues(self._repository)

    async def find(self) -> str | None:
        """The id of the Run that a request with this key has gone to."""
        if self._session and self._key and has_queues(self._repository):
            return await self._repository.find_message(self._session, self._key)
        return None

    async def commit(self, run: Run[Any], command: Command) -> None:
        """Commit the command, unless the key has been taken."""

        async def once(tree: Tree) -> list[Payload]:
            if await self.find():
                return []
            events = command(tree)
            return events if isinstance(events, list) else await events

        await run._root.command(once, key=self._key if self.is_kept else None)


async def command_for(
    runner: Runner[Any], run: Run[Any], decision: Decision, call_id: str
) -> Command:
    """`call_id` is the call that it is about, unless it steers or cancels."""
    host = HostCommand(runner._runtime, _BY)
    match decision.decision:
        case "approve":
            arguments = None if decision.arguments is UNSET else decision.arguments
            return partial(host.approve, call_id, arguments)
        case "reject":
            return partial(commands.reject, call_id=call_id, reason=decision.reason, by=_BY)
        case "answer":
            return partial(host.answer, call_id, decision.value)
        case "resolve":
            await _check_may_resolve(run, call_id)
            error = None if decision.error is UNSET else decision.error
            return partial(host.resolve, call_id, decision.result, error)
        case "steer":
            return partial(host.steer, run.id, decision.message or "", decision.key or None)
    return partial(commands.stop, run_id=run.id, event=RunStopping("canceled", by=_BY))


async def check_none_has_expired(run: Run[Any]) -> None:
    """For an approval that names no call. After an expiry, the first pending call is another one,
    which the caller may never have seen."""
    kinds = [it.kind async for it in run.events(follow=False) if it.kind in _ENDS_OF_APPROVAL]
    if kinds[-1:] == ["approval.expired"]:
        message = "An approval has expired, which is a rejection. Send /wait to see what followed."
        for item in (await run.snapshot()).pending:
            if item.kind == "approval":
                message += f" For the open call to {item.tool}, send /approve {item.call_id}."
                break
        raise PurraError("approval_expired", message)


async def _check_may_resolve(run: Run[Any], call_id: str) -> None:
    """`resolve` settles any uncertain write, but a caller only one that waited for a result."""
    call = commands.find_call(await run._root.load(), call_id)
    if call.is_write and call.may_have_happened and call.phase not in ("running", "settled"):
        events = [event async for event in run.events(follow=False)]
        if not any(it.kind == "tool.deferred" and it.payload.call_id == call_id for it in events):
            raise PurraError("forbidden", "Only an operator can settle an uncertain write.")
