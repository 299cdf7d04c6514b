"""Brings a message to its Run: a new one, an earlier one with its key, or the active one."""

import os
import time
from collections import Counter
from datetime import UTC, datetime
from typing import get_args

from msgspec.structs import replace

from purra.core.journal.private_events import RunRequest, RunRewound
from purra.core.machine import submission
from purra.core.values.checks import check_choice, check_name, check_type, check_wait
from purra.core.values.config import IfBusy
from purra.core.values.errors import PurraError, invalid
from purra.core.values.messages import Message
from purra.core.values.snapshot import ENDED, RunInfo
from purra.engine import hook_calls, new_runs, sessions
from purra.engine.drivers import Drivers
from purra.engine.runtime import WorkflowFunction
from purra.hooks import RunContext
from purra.process import clock
from purra.repositories.abilities import check_can_keep, has_queues
from purra.run import busy_sessions, repeated_requests
from purra.run.root import RootHandle, resume


class Submitter:
    """One call to `submit`, `invoke` or `fork`. Without `start`, the handle drives nothing."""

    def __init__(
        self,
        drivers: Drivers,
        request: RunRequest,
        *,
        run_id: str | None = None,
        session: str | None = None,
        start: bool = True,
        start_at: datetime | None = None,
        if_busy: IfBusy = "refuse",
    ) -> None:
        drivers.check_open()
        for option, value in ("run_id", run_id), ("session", session):
            if value is not None:
                check_name(option, value)
        check_choice("if_busy", if_busy, get_args(IfBusy))
        assert drivers.runtime is not None
        self._drivers, self._runtime = drivers, drivers.runtime
        self._repository = drivers.repository
        # As it was given, and as `on_input` has left it.
        self._given = self._request = request
        self._key, self._start = run_id, start
        self._if_busy = if_busy if session is not None else "refuse"
        self._place = new_runs.Place(
            run_id=run_id or os.urandom(12).hex(),
            session=session,
            start_at=None if start_at is None else _in_the_future(start_at, self._if_busy),
            uses_queue=session is not None and (if_busy == "queue" or start_at is not None),
            has_key=bool(run_id) and self._if_busy != "refuse" and has_queues(self._repository),
        )
        if if_busy == "steer":
            submission.check_from_user(request.input)
        check_can_keep(self._repository, request, queues=self._place.uses_queue)
        if self._if_busy == "interrupt":  # a queued Run may be next, and keeps its place
            self._place = self._place._replace(uses_queue=has_queues(self._repository))

    async def submit(self) -> RootHandle:
        await self._runtime.priced_agents()  # so that an unknown price interrupts no other Run
        if self._runtime.hooks.on_input or self._if_busy != "refuse":
            if earlier := await self._find_earlier():
                return earlier
            await self.filter_input()
        if self._place.session and self._if_busy in ("steer", "interrupt"):
            return await self._steer_or_interrupt(self._place.session)
        return await self.create()

    async def filter_input(self) -> None:
        runtime, given = self._runtime, self._given
        if hook := runtime.hooks.on_input:
            context: RunContext[object] = RunContext(
                run_id=self._place.run_id,
                session=self._place.session,
                scope=given.scope,
                labels=given.labels,
                deps=runtime.deps,
            )
            input = await hook_calls.filter_input(hook, context, runtime.spec, given.input)
            if runtime.function:
                _check_still_fits(runtime.function, input)
            self._request = replace(given, input=input, is_filtered=input != given.input)

    async def create(self, rewound: RunRewound | None = None) -> RootHandle:
        self._drivers.check_open()
        handle = await self._drivers.shielded(self._create(rewound))
        # If its id was taken, that Run may have been deleted since.
        return handle or await self._find_earlier() or await self.create(rewound)

    async def _create(self, rewound: RunRewound | None) -> RootHandle | None:
        drivers, place, asked_at = self._drivers, self._place, time.monotonic()
        lease_s = drivers.lease_s if self._start else None
        created = await new_runs.create(
            self._repository, self._runtime, self._request, place, lease_s=lease_s, opening=rewound
        )
        if created is None:
            return None
        handle = self._handle(place.run_id)
        if rewound:
            await handle.link_and_start(drivers, created.lease, asked_at)
        elif self._start:
            handle.follow(started := drivers.start(created.lease, asked_at, created.tree))
            if place.uses_queue or place.start_at:
                drivers.keep_trying(place.run_id, started)
        return handle

    async def _steer_or_interrupt(self, session: str) -> RootHandle:
        """It looks again each time that the session changes hands under it."""
        refusals = Counter[tuple[str | None, str]]()
        while True:
            last = await sessions.last_holder(self._repository, session)
            # Only now, so that a repeat of this request cannot interrupt the Run that it began.
            if earlier := await self._find_earlier():
                return earlier
            try:
                if handle := await self._follow(last):
                    return handle
            except PurraError as error:
                # A store that is busy, yet keeps listing the same holder, would hold us for ever.
                refusal = last.run_id if last else None, error.code
                refusals[refusal] += 1
                if error.code not in ("session_busy", "unknown_run") or refusals[refusal] > 2:
                    raise

    async def _follow(self, last: RunInfo | None) -> RootHandle | None:
        """Bring the message to the session that this Run held last. None means to look again."""
        agent, given, request = self._runtime.spec, self._given, self._request
        if last and last.status not in ENDED:
            active = self._handle(last.run_id)
            try:
                if self._if_busy == "steer":
                    is_taken = await busy_sessions.steer(active, agent, given, request, self._key)
                    return active if is_taken else None
                await busy_sessions.interrupt(active, agent, request)
            except busy_sessions.HeldByUndo:
                self._place = self._place._replace(uses_queue=has_queues(self._repository))
        return await self.create()

    async def _find_earlier(self) -> RootHandle | None:
        session = None if self._if_busy == "refuse" else self._place.session
        tree = self._key and await repeated_requests.find_earlier(
            self._repository, self._runtime.spec.name, self._given, self._key, session
        )
        if not tree:
            return None
        return await resume(self._drivers, tree) if self._start else self._handle(tree.id)

    def _handle(self, run_id: str) -> RootHandle:
        drivers = self._drivers if self._start else None
        return RootHandle(self._repository, run_id, self._runtime, drivers)


def _check_still_fits(function: WorkflowFunction, input: tuple[Message, ...]) -> None:
    try:
        function.load_input(input)
    except ValueError:
        message = "The hook on_input must return the JSON of an input that the workflow takes."
        raise PurraError("hook_failed", message) from None


def _in_the_future(start_at: datetime, if_busy: IfBusy) -> datetime | None:
    """None if that time has come, so that the Run need not sleep."""
    check_type("start_at", start_at, datetime, "a datetime")
    if start_at.utcoffset() is None:
        raise invalid(
            f"start_at needs a time zone, as in datetime.now(UTC), and {start_at} has none."
        )
    if if_busy in ("steer", "interrupt"):
        raise invalid(
            f"A Run with a start_at waits for its turn, so if_busy cannot be {if_busy!r}."
        )
    if (wait_s := start_at.timestamp() - clock.now()) <= 0:
        return None
    check_wait("The time until start_at", wait_s)
    return start_at.astimezone(UTC)
