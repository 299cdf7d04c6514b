"""Skipping time, for `Clock` and the crash kit: let a Run come to rest, move the clock, wake it.

A Run is *at rest* when only the host or the clock can move it. That is read from its journal, so it
does not matter who drives it.
"""

import math
import time

from purra.core.journal import segments
from purra.core.journal.private_events import RunHeartbeat
from purra.core.journal.public_events import Payload
from purra.core.machine import waits
from purra.core.machine.decide import decide
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import adoption, commanding, gateway_health, journals
from purra.engine.drivers import Drivers
from purra.engine.wakeups import Signal
from purra.process import clock
from purra.run.root import RootHandle, resume

# An owner may let go of a Run without a commit.
_POLL_S = 0.05
# Commits are dated in whole microseconds, so this much more is sure to reach a due time.
_SLACK_S = 2e-6


async def come_to_rest(drivers: Drivers, run_id: str) -> tuple[Tree, float]:
    """Wait for that, and drive the Run if nobody does. Returns its state, and its next due time.

    A Run that these drivers cannot drive is at rest once it has no owner, and is never due.
    """
    repository, tree, changed = drivers.repository, Tree(run_id), Signal()
    handle = RootHandle(repository, run_id)
    unwatch = repository.watch(run_id, changed.set)
    try:
        while True:
            handle.final_state()  # this raises the error of a driver that has failed
            head = await repository.head(run_id)
            if head.seq != tree.seq:
                await journals.catch_up(repository, tree)
            elif tree.root.ending or head.parked:
                return tree, math.inf
            elif _only_waits(tree):
                return tree, waits.next_due_at(tree) if _can_drive(drivers, tree) else math.inf
            elif head.lease_left_s:
                await changed.wait(_POLL_S)
            elif not _can_drive(drivers, tree):
                return tree, math.inf
            else:
                handle.follow(await drivers.find_or_start(run_id))
                await changed.wait(_POLL_S)
    finally:
        unwatch()


def ahead_s_to_reach(due_at: float) -> float:
    return due_at - time.time() + _SLACK_S


def put_ahead(ahead_s: float) -> None:
    """Put the clock this far ahead of the system's, unless it is further already."""
    if ahead_s > clock.ahead_s:
        gateway_health.skip(ahead_s - clock.ahead_s)
        clock.ahead_s = ahead_s


async def wake(drivers: Drivers, run_id: str) -> None:
    """Have a Run read the clock again: its store, its driver and its alarm go by the system's."""
    tree = await commanding.commit_command(drivers.repository, run_id, _heartbeat)
    if _can_drive(drivers, tree):
        await resume(drivers, tree)


def _heartbeat(tree: Tree) -> list[Payload]:
    """Any command ends a sleep in the store, and is noticed by a driver that pauses."""
    return [RunHeartbeat()] if tree.status == "running" and waits.has_timer(tree) else []


def _only_waits(tree: Tree) -> bool:
    if tree.status == "waiting":
        return True
    if not waits.has_timer(tree) or any(run.busy for run in tree.active.values()):
        return False
    # An earlier test clock may have left the last commit in the future.
    tree.now = min(tree.now, segments.timestamp(clock.now()))
    return waits.next_due_at(tree) > tree.now and not decide(tree)


def _can_drive(drivers: Drivers, tree: Tree) -> bool:
    assert drivers.runtime is not None
    try:
        adoption.check_can_drive(drivers.runtime, tree)
    except PurraError as error:
        if error.code != "config_mismatch":
            raise
        return False
    return not drivers.closed
