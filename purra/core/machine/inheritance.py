"""Makes a retry's first events from its origin's journal. `lineage.py` says what they mean."""

from collections.abc import Iterable

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Segment, unpack
from purra.core.machine.apply import apply
from purra.core.machine.deadlines import pass_time
from purra.core.machine.state import Tree
from purra.core.values import prompts
from purra.core.values.budgets import Budgets

# These say nothing about where a Run has got to.
_LEFT_OUT = frozenset(
    {public.RunStarted, public.RunWaiting, public.ChildStarted, public.ChildCompleted}
    | {public.OutputDelta, public.OutputRetracted, public.ToolProgress, public.ToolFailed}
    | {public.PlanningDelta, public.PlanningProgress, private.Reasoning, private.ModelProgress}
    | {private.RunHeartbeat, private.RunRecovered, private.RunBlocked, private.RunUnblocked}
    | {private.RunLinked, public.MessageReceived, public.ToolResolved, private.PendingNotifying}
    | {private.PendingNotified, private.SetupStarted, private.SetupFailed, private.SetupResumed}
)


def first_events(
    run_id: str, origin: Tree, journal: Iterable[Segment], budgets: Budgets | None
) -> list[Payload]:
    """`journal` is that of `origin`, which has failed or been canceled."""
    tree, kept = Tree(origin.id), list[Payload]()
    # The Runs that the root's stop cut short, with the time that each had used.
    reopened: dict[str, float] = {}
    for segment in journal:
        batch = unpack(origin.id, segment)
        pass_time(tree, batch.at, batch.driven_s)
        for event in batch.events:
            if type(event) is private.RunStopping and not reopened:
                reopened = _cut_short(tree)
            if type(event) is private.RunInherited:
                kept += event.events
            elif not (reopened and _is_part_of_the_stop(tree, event, reopened)):
                kept.append(event)
            apply(tree, event)
    # A workflow's function is given the code of each failure, and must be again.
    left_out = _LEFT_OUT - {public.ToolFailed} if origin.root.agent.is_workflow else _LEFT_OUT
    kept = [it for it in kept if type(private.own_event(it)) not in left_out]
    start = 2 if origin.rewound else 1  # the events up to `run.configured` are not wrapped
    driven_s = {tree.runs[id].call_id or "": seconds for id, seconds in reopened.items()}
    return [
        public.RunStarted(origin.root.agent.name, origin.session),
        *kept[:start],
        private.RunInherited(tuple(_moved(it, run_id) for it in kept[start:])),
        private.RunContinued(origin.id, driven_s, budgets, origin.asked_at or origin.created_at),
    ]


def announce_children(tree: Tree) -> list[Payload]:
    """Tell a retry's readers of each child Run that it goes on with."""
    return [
        tree.wrap(run.id, public.ChildStarted(child.id, child.call_id or "", child.agent.name))
        for run in tree.active.values()
        for child in run.children
    ]


def _cut_short(tree: Tree) -> dict[str, float]:
    """A child that was already stopping for a reason of its own stays stopped."""
    return {
        run.id: tree.driven_s - run.idle_s
        for run in tree.active.values()
        if not any(it.stop for it in tree.path_to_root(run))
    }


def _is_part_of_the_stop(tree: Tree, stored: Payload, reopened: dict[str, float]) -> bool:
    """Whether the event only winds a reopened Run down. The real outcome of a call does not."""
    run, event = tree.unwrap(stored)
    if run.id not in reopened:
        return False
    if type(event) is private.ToolResult:
        call = tree.calls[event.call_id]
        if call.child:
            return call.child.id in reopened or event.content == prompts.RESULT_WITHHELD
        has_no_result = event.is_error and event.content in prompts.STOPPED_RESULTS
        return call.phase == "sleeping" or (has_no_result and call.phase != "running")
    return isinstance(event, private.RunStopping | public.Ending)


def _moved(event: Payload, run_id: str) -> Payload:
    """A child's id is its root's id, a dot, and the id of the call that started it."""
    if type(event) is not private.ChildEvent:
        return event
    return replace(event, child_run_id=f"{run_id}.{event.child_run_id.rpartition('.')[2]}")
