"""Starts and finds the Runs of one session context. A call can reach no others.

For an Agent, the context is a session. A workflow's Runs have none, so they carry it as a label.
"""

import asyncio
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from purra.agent import Agent
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import ENDED, RunInfo, Status
from purra.engine import journals, sessions
from purra.faas.decisions import RequestKey
from purra.repositories.abilities import has_labels, missing
from purra.run import Run
from purra.runner import Runner
from purra.workflow import Workflow

LABEL = "purra.context"


class AgentContext:
    """`name` is None for a call that has no context."""

    def __init__(self, agent: Agent[Any], name: str | None, scope: Any) -> None:
        self.runner, self.name, self._scope = agent, name, scope

    async def submit(self, message: str, run_id: str | None, *, start: bool) -> Run[Any] | None:
        """Start a Run, or find the one with this id. None if another call has got in first."""
        try:
            return await self.runner.submit(
                message,
                budgets=self.runner._budgets_or_default,
                run_id=run_id,
                session=self.name,
                scope=self._scope,
                start=start,
            )
        except PurraError as error:
            if error.code != "session_busy":
                raise
            return None

    async def current(self) -> RunInfo | None:
        """The Run that has or last had the session."""
        return await sessions.last_holder(self.runner.repository, self.name) if self.name else None

    async def find(self, run_id: str) -> RunInfo | None:
        info = await _listed(self.runner, run_id, session=self.name)
        return info if info and info.session == self.name else None

    async def check_has_one_run(self) -> None:
        """The store sees to that."""

    def key(self, key: str | None) -> RequestKey:
        return RequestKey(self.runner.repository, self.name, key)

    def check_can_keep(self, key: str | None) -> None:
        """For the `run_id` of a message that starts no Run."""
        if not self.key(key).is_kept:
            raise PurraError(
                "capability_missing",
                "This repository keeps a run_id only for a message that starts a Run. Leave it "
                "out, or use one of Purra's own repositories.",
            )


class WorkflowContext:
    """As `AgentContext`, but no store keeps a second Run from starting.

    Within an instance, a lock does. Two instances, or an operator's retry, can still make one.
    """

    _locks: ClassVar[WeakValueDictionary[object, asyncio.Lock]] = WeakValueDictionary()

    def __init__(self, workflow: Workflow[Any, Any], name: str | None, scope: Any) -> None:
        self.runner, self.name, self._scope = workflow, name, scope
        self._labels = {LABEL: name} if name else {}

    async def submit(self, message: str, run_id: str | None, *, start: bool) -> Run[Any] | None:
        workflow = self.runner
        try:
            input = workflow._load_input(message)
        except PurraError as error:
            if error.code != "invalid_argument":
                raise
            raise invalid(f"{error.message} The message must be the input's JSON.") from None
        place = asyncio.get_running_loop(), workflow.name, self.name or object()
        async with self._locks.setdefault(place, asyncio.Lock()):
            if start and await self._unended():
                return None
            return await workflow.submit(
                input,
                budgets=workflow._budgets_or_default,
                run_id=run_id,
                scope=self._scope,
                start=start,
                labels=self._labels,
            )

    async def current(self) -> RunInfo | None:
        """The latest Run that has not ended, or else the latest of all."""
        return next(iter(await self._unended() or await self._list(None, most=1)), None)

    async def find(self, run_id: str) -> RunInfo | None:
        info = await _listed(self.runner, run_id, session=None)
        return info if info and info.labels.get(LABEL) == self.name else None

    async def check_has_one_run(self) -> None:
        """For a request that names no Run or call, and so could reach one that it did not mean."""
        if len(runs := await self._unended()) > 1:
            raise PurraError(
                "ambiguous_id",
                "More than one Run of this session context has not ended: "
                f"{', '.join(it.run_id for it in runs)}. Send a decision with the run_id of one.",
            )

    def key(self, key: str | None) -> RequestKey:
        return RequestKey(self.runner.repository, None, None)

    def check_can_keep(self, key: str | None) -> None:
        if key is not None:
            raise PurraError(
                "capability_missing",
                "A workflow keeps a run_id only for a message that starts a Run. Leave it out, or "
                'send a "decision" with its "call_id", which is safe to repeat.',
            )

    async def _unended(self) -> list[RunInfo]:
        """Latest first. A Run may change its status meanwhile, so the latest is listed again."""
        found = [*await self._list("waiting"), *await self._list("running")]
        latest = {it.run_id: it for it in (*found, *await self._list(None, most=1))}
        unended = (it for it in latest.values() if it.status not in ENDED)
        return sorted(unended, key=lambda it: it.created_at, reverse=True)

    async def _list(self, status: Status | None, *, most: int = 100) -> list[RunInfo]:
        """An operator's undo inherits the label, but is none of the caller's Runs."""
        repository, found, after = self.runner.repository, list[RunInfo](), None
        if not self._labels:
            return found
        if not has_labels(repository):
            raise missing("labels")
        while not found:
            page = await repository.list_runs(
                status=status, agent=self.runner.name, labels=self._labels, limit=most, after=after
            )
            for info in page:
                if not (await journals.load_start(repository, info.run_id)).undoing:
                    found.append(info)
            if len(page) < most:
                break
            after = page[-1].run_id
        return found


Context = AgentContext | WorkflowContext


def context_of(runner: Agent[Any] | Workflow[Any, Any], name: str | None, scope: Any) -> Context:
    if isinstance(runner, Workflow):
        return WorkflowContext(runner, name, scope)
    return AgentContext(runner, name, scope)


async def _listed(runner: Runner[Any], run_id: str, *, session: str | None) -> RunInfo | None:
    after = None
    while page := await runner.repository.list_runs(
        agent=runner.name, session=session, prefix=run_id, after=after
    ):
        for info in page:  # `job-1` is listed after `job-10`
            if info.run_id == run_id:
                return info
        after = page[-1].run_id
    return None
