"""Has the few short Runs of a history treated as a busy process treats many long ones.

Their deltas wait to share commits, and their states are kept between one use and the next.
"""

from collections import deque
from random import Random

from msgspec import Struct
from msgspec.structs import asdict

from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.engine import journals, pacing, recent_states
from purra.engine.pacing import Pacer
from purra.engine.recent_states import RecentStates
from purra.engine.wakeups import Signal
from tests.simulation.store import finish

SHARE = 0.5


def replacements(world):
    checking = RecentStates, "take", _checking(world, RecentStates.take)
    if Random(f"busy {world.seed}").random() >= SHARE:
        return [checking, (pacing, "SPACING_S", 0)]
    return [
        checking,
        (pacing, "SPACING_S", pacing.LONGEST_DELAY_S),
        (Pacer, "wake_in_turn", _among_others(world, Pacer.wake_in_turn)),
        (recent_states, "LEAST_EVENTS", 0),
    ]


def _among_others(world, wake_in_turn):
    def after_another_stream(pacer, driver):
        world.count("outcome", "deltas waited")
        wake_in_turn(pacer, Signal())
        wake_in_turn(pacer, Signal())
        wake_in_turn(pacer, driver)

    return after_another_stream


def _checking(world, take):
    async def checked(states, run_id, history=None):
        # A process is made too old after it has started, and may have read newer events by then.
        if world.loop.process in world.store.too_old and any(
            it.tree.id == id and it.tree.seq >= seq
            for it in states._kept
            for id, seq in world.store.newer
        ):
            states.clear()
        kept = [it.tree for it in states._kept]
        tree = await take(states, run_id, history)
        if any(it is tree for it in kept):
            world.count("outcome", "state reused")
            _compare_with_journal(world, tree)
        return tree

    return checked


def _compare_with_journal(world, tree):
    # The Run of an `invoke` is not stored. A deletion rewrites journals, and has its own checks.
    if tree.id not in world.store.runs or world.store.deleted:
        return
    journal = finish(journals.read_all(world.store.repository, tree.id))
    fold(fresh := Tree(tree.id, tree.history), [it for it in journal if it.last <= tree.seq])
    if paths := list(_differences(fresh, tree, "tree")):
        found = f"{world.store.label(tree.id)} at #{tree.seq} differs in {paths[0]}"
        world.fail("a kept state is its journal's", found)


def _differences(one, other, path):
    """By value, though a workflow's steps compare by identity."""
    if one == other:
        return
    if isinstance(one, Struct) and type(one) is type(other):
        one, other = asdict(one), asdict(other)
    elif isinstance(one, list | tuple | deque) and type(one) is type(other):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict) and list(one) == list(other):
        for key in one:
            yield from _differences(one[key], other[key], f"{path}.{key}")
    # A driver adds idle seconds up in smaller steps than a fold does.
    elif not (path.endswith(".idle_s") and abs(one - other) < 1e-6):
        yield path
