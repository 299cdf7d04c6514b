"""What a reader gets of a stored Run. For a deleted one, the checks use what it last got."""

from dataclasses import dataclass

from purra import Run


@dataclass
class Deleted:
    at: float
    segments: list
    events: list
    snapshot: object


async def read_events(repository, run_id):
    run = await Run.open(repository, run_id)
    return [event async for event in run.events(private=True, follow=False)]


async def read_snapshot(repository, run_id):
    return await (await Run.open(repository, run_id)).snapshot()


async def delete(repository, run_id, now):
    """Delete a Run, and return what it held."""
    segments, events = await repository.read(run_id, 0), await read_events(repository, run_id)
    deleted = Deleted(now, segments, events, await read_snapshot(repository, run_id))
    await repository.delete(run_id)
    return deleted
