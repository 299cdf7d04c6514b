"""Stores a retry, and links its origin to it. `core/machine/lineage.py` has the rules."""

import time
from functools import partial

from purra.core.journal import segments
from purra.core.journal.errors import reporting_faults
from purra.core.journal.private_events import RunStopping
from purra.core.journal.segments import Segment
from purra.core.machine import inheritance, lineage
from purra.core.machine.adoption import stored_config
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.budgets import Budgets
from purra.core.values.errors import PurraError
from purra.engine import adoption, journals
from purra.engine.runtime import AgentRuntime
from purra.repositories.deletions import MarksDeletions
from purra.repositories.protocol import Lease, NewRun, RunRepository


async def create_retry(
    repository: RunRepository,
    runtime: AgentRuntime,
    origin_id: str,
    budgets: Budgets | None,
    lease_s: float,
) -> tuple[str, Lease | None]:
    """The id of the Run that retries this one, and its lease unless it existed already."""
    head, origin, journal = await repository.head(origin_id), Tree(origin_id), list[Segment]()
    while origin.seq < head.seq:
        journal += (page := await journals.read(repository, origin_id, origin.seq))
        fold(origin, page)
    run_id = lineage.retry_id(origin)
    # Listed first, or a retry that another host makes meanwhile could be taken for a later Run.
    latest = await repository.list_runs(session=origin.session, limit=1) if origin.session else []
    if await repository.read(run_id, 0):
        return run_id, None
    lineage.check_may_retry(origin)
    adoption.check_can_drive(runtime, origin)
    if latest and latest[0].run_id != origin_id:
        raise lineage.moved_on(origin, latest[0].run_id)
    with reporting_faults(origin_id):
        events, tree = inheritance.first_events(run_id, origin, journal, budgets), Tree(run_id)
        for event in events:
            apply(tree, event)
        events += inheritance.announce_children(tree)
        if reconfigured := adoption.take_over(runtime, tree, is_retry=True):
            apply(tree, reconfigured)
            events.append(reconfigured)
    new = NewRun(
        run_id=run_id,
        agent=runtime.spec.name,
        config=stored_config(tree),
        session=origin.session,
        binding=origin.session and config.binding(runtime.spec, origin.root.request.scope),
        count=len(events),
        data=segments.pack(segments.timestamp(time.time()), 0, events),
        lease_s=lease_s,
    )
    return run_id, await repository.create(new)


async def link(repository: RunRepository, retry: Tree) -> RunStopping | None:
    """Record a retry in its origin's journal. If it cannot take that Run's place, it must stop.

    A driver does this before any work. Were it done on creating the retry, a crash between the two
    commits would leave either an origin that can never be retried, or one that can be twice.
    """
    assert retry.origin is not None
    try:
        if retry.session is not None:
            await _check_is_next_in_session(repository, retry, retry.origin)
        # The origin's compactions, which the retry has inherited, may quote a deleted Run.
        if isinstance(repository, MarksDeletions) and await repository._follows_deleted(
            retry.origin
        ):
            await repository._mark_follows_deleted(retry.id)
        command = partial(lineage.record_retry, retry=retry)
        await journals.commit_command(repository, retry.origin, command)
    except PurraError as error:
        if error.code in lineage.REFUSALS:
            return RunStopping(error.code, error.message)
        if error.code != "unknown_run":  # an origin that has been deleted needs no record
            raise
    return None


async def _check_is_next_in_session(repository: RunRepository, retry: Tree, origin_id: str) -> None:
    """Another Run may have come and gone while the retry was being created."""
    for before in await repository.list_runs(session=retry.session, after=retry.id, limit=1):
        if before.run_id != origin_id:
            raise lineage.moved_on(await journals.load_start(repository, origin_id), before.run_id)
