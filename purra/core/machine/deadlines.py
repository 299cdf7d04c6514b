"""The time that counts toward a deadline.

Each commit holds the seconds for which the tree has been driven, and that is the root's clock.
A child's clock runs only while it, or a Run below it, has work in flight.
"""

import math

from purra.core.machine.state import RunState, Tree

# A crash forgets the time since the last commit, so one is made at least this many times.
_COMMITS_FOR_EACH_DEADLINE = 20
_LEAST_HEARTBEAT_S = 0.05


def pass_time(tree: Tree, driven_s: float) -> None:
    """Move the clocks on to the time of a commit, before its events are applied."""
    if driven_s <= tree.driven_s:
        return
    if len(tree.active) > 1:
        counting = _counting(tree)
        for run in tree.active.values():
            if run.id not in counting:
                run.idle_s += driven_s - tree.driven_s
    tree.driven_s = driven_s


def seconds_left(tree: Tree, run: RunState) -> float:
    deadline_s = run.order.budgets.deadline_s
    return math.inf if deadline_s is None else deadline_s - (tree.driven_s - run.idle_s)


def next_check(tree: Tree) -> tuple[float, float]:
    """The seconds until a deadline passes, and the most seconds to leave between two commits."""
    left_s = heartbeat_s = math.inf
    counting = None
    for run in tree.active.values():
        if (deadline_s := run.order.budgets.deadline_s) is not None and not run.stop:
            counting = counting or _counting(tree)
            if run.id in counting:
                left_s = min(left_s, seconds_left(tree, run))
                heartbeat_s = min(heartbeat_s, deadline_s / _COMMITS_FOR_EACH_DEADLINE)
    return left_s, max(heartbeat_s, _LEAST_HEARTBEAT_S)


def _counting(tree: Tree) -> set[str]:
    """The ids of the Runs whose clocks are running."""
    busy = (run for run in tree.active.values() if run.busy)
    return {tree.id, *(it.id for run in busy for it in tree.lineage(run))}
