"""Folds stored segments into a state, and tells a damaged journal from a bug in Purra."""

from collections.abc import Callable, Iterable

from purra.core.journal.errors import damaged
from purra.core.journal.private_events import ChildEvent, ModelCompleted, RunInherited
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Batch, Segment, unpack
from purra.core.machine.apply import apply
from purra.core.machine.deadlines import pass_time
from purra.core.machine.state import Tree
from purra.core.values.errors import describe, internal

# What `apply` raises for an event that is out of place, or that holds a value out of range.
_SIGNS_OF_DAMAGE = (IndexError, AssertionError, ValueError, OverflowError, RecursionError)


def fold(
    tree: Tree, segments: Iterable[Segment], step: Callable[[Tree, Payload], None] | None = None
) -> None:
    """Apply each event of the segments, which must follow on from `tree.seq`.

    A `step` is called in place of `apply`, and must call that itself.
    """
    step = step or apply
    for segment in segments:
        batch = unpack(tree.id, segment)
        try:
            pass_time(tree, batch.at, batch.driven_s)
            for event in batch.events:
                step(tree, event)
        except Exception as error:
            if isinstance(error, _SIGNS_OF_DAMAGE) or _is_unknown_name(error, tree.id, batch):
                cause = f"event {tree.seq} does not fit: {describe(error)}"
                raise damaged(tree.id, cause) from None
            raise internal(tree.id, error) from error
    if tree.id not in tree.runs:
        raise damaged(tree.id, "its first events are missing")


def _is_unknown_name(error: Exception, run_id: str, batch: Batch) -> bool:
    """Whether a failed look-up was for a Run, a call or a tool that the batch itself names."""
    names, events = [run_id], list(batch.events)
    for event in events:
        if isinstance(event, RunInherited):
            events += event.events
        if isinstance(event, ChildEvent):
            names.append(event.child_run_id)
            event = event.event
        if isinstance(event, ModelCompleted):
            names += [call.tool for call in event.calls]
        names.append(getattr(event, "call_id", run_id))
    return isinstance(error, KeyError) and any(key in names for key in error.args)
