"""A rerun's first events: the recorded request, under today's Agent."""

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Batch
from purra.core.machine.apply import apply
from purra.core.machine.deadlines import pass_time
from purra.core.machine.state import Tree
from purra.core.values import differences
from purra.core.values.errors import PurraError
from purra.engine import adoption
from purra.testing.playback import filters
from purra.testing.playback.comparison import diverged
from purra.testing.playback.rerun import Rerun


async def begin(rerun: Rerun, recorded: Tree, first: Batch) -> None:
    """`recorded` is the state after the `first` commit."""
    tree = rerun.tree
    pass_time(tree, first.at, first.driven_s)
    if recorded.retry_of:
        await _begin_retry(rerun, first.events)
        return
    for event in first.events:
        if isinstance(event, private.RunConfigured):
            event = await _configured(rerun, recorded, event)
        apply(tree, event)
    apply(tree, private.RunGuarded())


async def _configured(
    rerun: Rerun, recorded: Tree, event: private.RunConfigured
) -> private.RunConfigured:
    root, request = recorded.root, event.order
    agents = await rerun.runtime.priced_agents()
    if root.agent.schema_version == 1:  # with the schemas that a resumed Run of 0.1 keeps
        agents = differences.with_prices_of(rerun.runtime.former_agents, agents)
    if request.planning_mode == "planned" and not agents[0].plans:
        raise diverged(root, "the start", "makes a plan", "has no planner")
    # A fork may have copied input that was filtered in its origin.
    is_filtered = request.is_filtered or bool(recorded.rewound and "on_input" in root.agent.hooks)
    input = await filters.of_input(
        rerun.runtime, agents[0], recorded, root, request.input, is_filtered
    )
    return replace(event, agents=agents, order=replace(request, input=input))


async def _begin_retry(rerun: Rerun, events: list[Payload]) -> None:
    """What it inherited stays as it was. Today's Agent takes over from there, as in `retry`."""
    tree = rerun.tree
    for event in events:
        if not isinstance(event, private.RunReconfigured):
            apply(tree, event)
    try:
        reconfigured = await adoption.take_over(rerun.runtime, tree, is_retry=True)
    except PurraError as error:
        if error.code not in adoption.MISMATCHES:
            raise
        raise diverged(tree.root, "the retry", "goes on", f"is refused: {error.message}") from None
    if reconfigured:
        apply(tree, reconfigured)
