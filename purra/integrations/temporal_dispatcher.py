"""Tells Temporal about Runs that can move and have no live owner, and ends waits that expire."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from purra.core.journal.errors import UNREADABLE
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo
from purra.engine import adoption, journals, sessions
from purra.engine.drivers import Drivers
from purra.engine.expiries import Expiries
from purra.engine.listings import list_all
from purra.engine.worker import FATAL, POLL_S
from purra.integrations.temporal_activity import DriveActivity
from purra.integrations.temporal_workflow import SIGNAL, WORKFLOW, Ticket
from purra.process.extras import extra
from purra.repositories.abilities import has_timers

with extra("temporal"):
    from temporalio.api.workflowservice.v1 import SignalWithStartWorkflowExecutionRequest
    from temporalio.client import Client
    from temporalio.converter import WorkflowSerializationContext
    from temporalio.service import RPCError, RPCStatusCode

T = TypeVar("T")

_log = logging.getLogger("purra")

_AT_ONCE = 16
_LEAST_REST_S = 0.02
_LONGEST_REMINDER_S = 600.0
# A Run is overdue once the pause between its reminders is this many leases: seven leases in all.
_OVERDUE = 4
# How long a sleeping Run's own timer has to wake it, before we take it that it has none.
_TIMER_GRACE_S = 0.5
_CALL_TIMEOUT = timedelta(seconds=5)
# Nothing announces an expiry. Temporal then needs a part of the second within which a Run moves.
_POLL_S = 0.5
# Temporal has five levels of priority, of which the first goes first and the third is the default.
_DEFAULT_LEVEL, _MOST_PRIORITY = 3, 2


class _Seen(NamedTuple):
    """Unless the Run moves, its next check is at the monotonic time `due`.

    A change of `queued` or `wake_at` counts as a move too, though it adds nothing to the journal.
    """

    seq: int
    queued: bool
    wake_at: datetime | None
    due: float
    pause_s: float = 0.0


class Dispatcher:
    """It lists only Runs that are "running", so waiting and ended ones cost it nothing.

    Sleeping ones are in that listing, but are neither looked up nor signalled until they are due.
    Queued ones are not signalled until their turn.
    """

    def __init__(
        self, drivers: Drivers, agent: str, client: Client, task_queue: str, activity: DriveActivity
    ) -> None:
        self._drivers, self._agent, self._client, self._task_queue = (
            drivers,
            agent,
            client,
            task_queue,
        )
        self._activity, self._long_timers = activity, activity.long_timers
        self._seen: dict[str, _Seen] = {}
        self._expiries = Expiries(drivers.repository, agent)

    async def run(self) -> None:
        """Work until the Agent is closed."""
        drivers, news, failing = self._drivers, asyncio.Event(), False
        unwatch = drivers.repository.watch(None, lambda *_: news.set())
        try:
            while not drivers.closed:
                news.clear()
                try:
                    listing_s, is_done = await self._sweep()
                    await (self._rest(listing_s, news) if is_done else self._expiries.end_due())
                    failing = False
                except (PurraError, RPCError) as error:
                    if drivers.closed:  # so the host may have closed the store during this call
                        return
                    if isinstance(error, PurraError) and error.code in FATAL:
                        raise
                    if not failing:
                        _log.warning("Cannot pass Runs to Temporal, and will try on: %s", error)
                    failing = True
                    await asyncio.sleep(POLL_S)
        finally:
            unwatch()

    async def _rest(self, listing_s: float, news: asyncio.Event) -> None:
        """A long listing should take a tenth of the time, or a hundredth if nothing happens."""
        drivers = self._drivers
        # A store need not give notice when another process passes a session on.
        awaits_a_turn = any(seen.queued for seen in self._seen.values())
        quiet_until = time.monotonic() + min(
            0 if awaits_a_turn else 99 * listing_s, drivers.lease_s
        )
        quiet_until = min([quiet_until, *(seen.due for seen in self._seen.values())])
        await asyncio.sleep(min(max(_LEAST_REST_S, 9 * listing_s), 5 * POLL_S))
        while not drivers.closed:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_POLL_S, drivers.lease_s / 3)):
                    await news.wait()
            # The store gives notice of these commits, as it does of a decision.
            if await self._expiries.end_due():
                return
            if news.is_set() or time.monotonic() >= quiet_until:
                return

    async def _sweep(self) -> tuple[float, bool]:
        """Returns how long the listing took, and whether each Run that was due has been checked.

        A backlog takes several sweeps, so that it holds up neither an urgent Run nor an expiry.
        """
        began, on_timers = time.monotonic(), list(self._long_timers)
        while self._activity.parked:
            self._seen.pop(self._activity.parked.pop(), None)
        runs = await list_all(self._drivers.repository, status="running", agent=self._agent)
        self._drivers.outages.note_silence(began)
        listed = {run.run_id for run in runs}
        self._seen = {id: seen for id, seen in self._seen.items() if id in listed}
        for run in runs:
            if run.wake_at and self._has_moved(run):
                self._note_asleep(run, run.last_seq, run.wake_at.timestamp() - time.time())
        now = time.monotonic()
        due = sorted((run for run in reversed(runs) if self._is_due(run, now)), key=self._place)
        is_done = await self._each(self._check, due, now + max(_POLL_S, 9 * (now - began)))
        await self._each(self._nudge, [id for id in on_timers if id not in listed], math.inf)
        return now - began, is_done

    def _place(self, run: RunInfo) -> tuple[int, float]:
        """Higher priorities go first, and then the Runs that have moved."""
        return -run.priority, 0.0 if self._has_moved(run) else self._seen[run.run_id].due

    async def _each(
        self, action: Callable[[T], Awaitable[None]], items: Sequence[T], until: float
    ) -> bool:
        """Returns whether it got through them before the monotonic time `until`."""
        for start in range(0, len(items), _AT_ONCE):
            if self._drivers.closed or (start and time.monotonic() > until):
                return False
            actions = map(action, items[start : start + _AT_ONCE])
            for error in await asyncio.gather(*actions, return_exceptions=True):
                if error and not _is_deleted(error):
                    raise error
        return True

    def _note(self, run: RunInfo, seq: int, check_in_s: float, pause_s: float = 0.0) -> None:
        due = time.monotonic() + check_in_s
        self._seen[run.run_id] = _Seen(seq, run.queued, run.wake_at, due, pause_s)

    def _note_asleep(self, run: RunInfo, seq: int, wake_in_s: float) -> None:
        self._long_timers[run.run_id] = time.monotonic() + wake_in_s
        self._note(run, seq, wake_in_s + _TIMER_GRACE_S)

    def _has_moved(self, run: RunInfo) -> bool:
        seen = self._seen.get(run.run_id)
        return seen is None or seen[:3] != (run.last_seq, run.queued, run.wake_at)

    def _is_due(self, run: RunInfo, now: float) -> bool:
        news = self._has_moved(run) or self._seen[run.run_id].due <= now
        return news and not self._drivers.find(run.run_id)

    async def _check(self, run: RunInfo) -> None:
        repository, activity = self._drivers.repository, self._activity
        # One whose `setup` fails is blocked too, but any worker may try it again.
        was_passed_over = (run.blocked or "").startswith(tuple(adoption.MISMATCHES))
        if was_passed_over and not activity.has_room:
            return  # its journal would be read for nothing, so leave it to a later sweep
        head = await repository.head(run.run_id)
        if head.status != "running":
            return
        if head.wake_in_s:
            self._note_asleep(run, head.seq, head.wake_in_s)
            return
        if head.lease_left_s:
            self._note(run, head.seq, POLL_S)
            return
        if head.parked or (run.queued and not await self._is_stopping(run.run_id)):
            self._seen[run.run_id] = _Seen(head.seq, True, None, math.inf)
            return
        # A store written for 0.1 does not say which Runs are blocked.
        may_be_blocked = was_passed_over or not has_timers(repository)
        blocked_for = await activity.blocked_for(run.run_id) if may_be_blocked else None
        if blocked_for:  # its workflow tries ever more seldom
            self._long_timers[run.run_id] = math.inf
        if blocked_for == "others":
            # Temporal cannot tell the workers apart, and might offer it to the wrong ones for long.
            await activity.take(run.run_id)
            self._note(run, head.seq, 0.0)
        else:
            await self._remind(run, head.seq, is_blocked=blocked_for == "us")

    async def _is_stopping(self, run_id: str) -> bool:
        """A queued Run needs a driver only if whoever canceled it did not live to end it."""
        tree = await _if_readable(journals.load(self._drivers.repository, run_id))
        return tree is not None and tree.root.stop is not None

    async def _remind(self, run: RunInfo, seq: int, *, is_blocked: bool) -> None:
        """Reminders bring back a workflow that was terminated, or that Temporal lost."""
        await self._signal(run, seq)
        lease_s, seen = self._drivers.lease_s, self._seen.get(run.run_id)
        last_s = seen.pause_s if seen and seen.seq == seq else 0.0
        pause_s = min(last_s * 2 or lease_s, _LONGEST_REMINDER_S)
        self._note(run, seq, pause_s, pause_s)
        # A task that Temporal has lost is never timed out, and no signal brings it back. But if we
        # are busy, a backlog may explain the delay.
        is_overdue = not is_blocked and last_s >= min(_OVERDUE * lease_s, _LONGEST_REMINDER_S)
        if is_overdue and self._activity.is_idle and await self._activity.take(run.run_id):
            _log.warning("Temporal has not placed Run %s, so this idle worker took it", run.run_id)

    async def _nudge(self, run_id: str) -> None:
        """Wake the workflow, if it is still open, of a Run that has moved on without it."""
        workflow = self._client.get_workflow_handle(self._workflow_id(run_id))
        timer_ends = self._long_timers[run_id]
        try:
            if timer_ends > time.monotonic():
                await workflow.signal(SIGNAL, rpc_timeout=_CALL_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        if self._long_timers[run_id] == timer_ends:  # unless it has gone to sleep again meanwhile
            del self._long_timers[run_id]

    def _workflow_id(self, run_id: str) -> str:
        return f"{self._task_queue}/{run_id}"

    async def _signal(self, run: RunInfo, seq: int) -> None:
        """Temporal drops a signal whose request id it has seen, so however many workers tell it,
        however often, the history gets one. `Client.start_workflow` has no public way to set it."""
        client, lease_s = self._client, self._drivers.lease_s
        workflow_id = self._workflow_id(run.run_id)
        occasion = f"{workflow_id} {run.created_at.timestamp()} {seq}"
        if run.session and await self._has_come_to_its_turn(run.run_id, run.session):
            occasion += " turn"
        # The worker decodes with this context, from which a codec may take its key.
        converter = client.data_converter.with_context(
            WorkflowSerializationContext(namespace=client.namespace, workflow_id=workflow_id)
        )
        request = SignalWithStartWorkflowExecutionRequest(
            namespace=client.namespace,
            identity=client.identity,
            workflow_id=workflow_id,
            request_id=str(uuid.uuid5(uuid.NAMESPACE_URL, occasion)),
            signal_name=SIGNAL,
            input=await converter.encode_wrapper([Ticket(run.run_id, lease_s)]),
        )
        request.workflow_type.name, request.task_queue.name = WORKFLOW, self._task_queue
        if run.priority:
            request.priority.priority_key = _level(run.priority)
        # A step that a dead worker took is given to another after this long.
        request.workflow_task_timeout.FromTimedelta(timedelta(seconds=min(max(lease_s, 2), 10)))
        await client.workflow_service.signal_with_start_workflow_execution(
            request, timeout=_CALL_TIMEOUT
        )

    async def _has_come_to_its_turn(self, run_id: str, session: str) -> bool:
        """A scheduled Run is signalled for its timer and for its turn, with the same `seq`."""
        start = await _if_readable(journals.load_start(self._drivers.repository, run_id))
        if start is None or start.start_at is None:
            return False
        holder = await sessions.last_holder(self._drivers.repository, session)
        return holder is not None and holder.run_id == run_id


def _level(priority: int) -> int:
    return _DEFAULT_LEVEL - max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY))


async def _if_readable(loading: Awaitable[Tree]) -> Tree | None:
    """A Run that cannot be read must not hold up the others. Its driver reports the fault."""
    try:
        return await loading
    except PurraError as error:
        if error.code not in UNREADABLE:
            raise
        return None


def _is_deleted(error: BaseException) -> bool:
    return isinstance(error, PurraError) and error.code == "unknown_run"
