"""Stores a retry. `core/machine/lineage.py` has the rules."""

from purra.core.journal import segments
from purra.core.journal.errors import reporting_faults
from purra.core.machine import admission, inheritance, lineage, submission
from purra.core.machine.adoption import stored_config
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.budgets import Budgets
from purra.engine import adoption, journals, sessions
from purra.engine.chains import has_other_chain
from purra.engine.runtime import AgentRuntime
from purra.engine.undone_writes import knows_an_undone_write
from purra.engine.undos import retry_undo
from purra.process import clock
from purra.repositories.protocol import Lease, NewRun, RunRepository


async def create_retry(
    repository: RunRepository,
    runtime: AgentRuntime,
    origin_id: str,
    budgets: Budgets | None,
    lease_s: float,
) -> tuple[str, Lease | None]:
    """The id of the Run that retries this one, and its lease unless it existed already."""
    journal = await journals.read_all(repository, origin_id)
    fold(origin := Tree(origin_id), journal)
    if origin.undoing:
        return await retry_undo(repository, runtime, origin, lease_s)
    run_id = lineage.retry_id(origin)
    # Listed first, or a retry that another host makes meanwhile could be taken for a later Run.
    latest = None
    if origin.session and origin.is_admitted:  # one that never began has no place to keep
        latest = await sessions.last_holder(repository, origin.session)
    if await repository.read(run_id, 0):
        return run_id, None
    lineage.check_may_retry(origin)
    if await has_other_chain(repository, origin):
        raise lineage.already_forked(origin)
    if await knows_an_undone_write(repository, origin):
        raise lineage.already_undone(origin)
    adoption.check_can_drive(runtime, origin)
    if budgets and budgets.max_cost is not None:
        agents = await runtime.priced_agents()
        submission.check_can_keep_budgets(agents, budgets, origin.root.request.allowed_tools)
    if latest and latest.run_id != origin_id:
        raise lineage.moved_on(origin.session, origin_id, latest.run_id)
    with reporting_faults(origin_id):
        events, tree = inheritance.first_events(run_id, origin, journal, budgets), Tree(run_id)
        for event in events:
            apply(tree, event)
        events += inheritance.announce_children(tree)
        if reconfigured := await adoption.take_over(runtime, tree, is_retry=True):
            apply(tree, reconfigured)
            events.append(reconfigured)
    new = NewRun(
        run_id=run_id,
        agent=runtime.spec.name,
        config=stored_config(tree),
        session=origin.session,
        binding=origin.session and config.binding(runtime.spec, origin.root.request.scope),
        count=len(events),
        data=segments.pack(segments.timestamp(clock.now()), 0, events),
        lease_s=lease_s,
        labels=tree.root.request.labels,
        priority=tree.root.request.priority,
        entry=admission.entry(tree.uses_queue and not tree.is_admitted, tree.start_at is not None),
        max_queued=None if tree.is_admitted else runtime.spec.limits.queued_runs,
    )
    return run_id, await repository.create(new)
