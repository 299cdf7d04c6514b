"""Damaged journals: read in every way, decided, steered, adopted, retried, forked and undone."""

import asyncio
import json
import shutil
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from purra import MemoryRepository, PurraError, Run, Session, SqliteRepository, Workflow
from purra.core.journal.segments import Segment, one_by_one
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.machine.views import summary as summarise
from purra.core.values import config
from purra.engine.journals import load
from purra.operations.timeline import read_timeline
from purra.repositories.protocol import Commit, NewRun
from tests.fuzz import scenes as newer_scenes
from tests.fuzz.mutate import reshape, scramble, shuffle
from tests.stored import scenes
from tests.support import journal


async def samples():
    """Each stored Run's id, agent and commits, with the summary as of each commit."""
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copy(Path(scenes.__file__).with_name("sqlite-1.db"), folder)
        async with SqliteRepository(path) as stored:
            found = await runs_in(stored)
    await newer_scenes.write(repository := MemoryRepository())
    return found + await runs_in(repository)


async def runs_in(repository):
    found = []
    for info in await repository.list_runs():
        tree, commits = Tree(info.run_id), []
        while page := await repository.read(tree.id, tree.seq):
            for segment in page:
                fold(tree, [segment])
                commits.append((json.loads(segment.data), summarise(tree)))
        found.append((info, commits))
    return found


def binding_of(info, first_batch):
    """What the Run's session keeps, which a retry or a fork must match."""
    tree = Tree(info.run_id)
    fold(tree, [Segment(1, count_in(first_batch[2]), json.dumps(first_batch).encode())])
    return info.session and config.binding(tree.root.agent, tree.root.request.scope)


def count_in(entries):
    return len(one_by_one(entries))


def damage(random, batch, donor):
    """The count of events, and their bytes."""
    at, driven_s, events = batch
    move = random.random()
    if move < 0.05:
        return count_in(events), scramble(random, json.dumps(batch).encode())
    if move < 0.1:
        return count_in(events), reshape(random, batch)
    if move < 0.5:
        events = shuffle(random, events, donor) or events
        parts = [json.dumps(it).encode() for it in events]
    else:
        parts, place = [json.dumps(it).encode() for it in events], random.randrange(len(events))
        parts[place] = reshape(random, events[place], random.choice([events, donor]))
    return count_in(events), b"[%r,%r,[%b]]" % (at, driven_s, b",".join(parts))


async def store(random, repository, info, commits, donor, binding):
    commits = commits[: random.randint(1, len(commits))]
    rows = [(count_in(batch[2]), json.dumps(batch).encode()) for batch, _ in commits]
    place = random.choice([0, -1, random.randrange(len(rows))])
    rows[place] = damage(random, commits[place][0], donor)
    summary = commits[-1][1]
    if summary.pending and random.random() < 0.3:
        summary = replace(summary, pending=reshape(random, json.loads(summary.pending)))
    id, (seq, data) = info.run_id, rows[0]
    names = {"run_id": id, "agent": info.agent, "config": "", "session": info.session}
    lease = await repository.create(
        NewRun(**names, binding=binding, count=seq, data=data, lease_s=60)
    )
    for place, (count, data) in enumerate(rows[1:], 2):
        last = summary if place == len(rows) else None
        assert await repository.append(Commit(id, seq, count, data, lease.token, last))
        seq += count
    await repository.release(lease)


async def read(repository, run, session):
    async def events():
        for event in await journal(run):
            event.to_json().encode()

    timeline = partial(read_timeline, run, last_seq=10**6, private=True)
    messages = Session(repository, session or "none").messages
    for reading in events, run.snapshot, timeline, repository.pending, messages:
        with suppress(PurraError):
            await reading()


async def finish(repository, run):
    """Damage can make a pause or a sleep last for years. A cancel must still end the Run."""
    finishing = asyncio.create_task(newer_scenes.finish(run))
    try:
        while not (await asyncio.wait([finishing], timeout=0.05))[0]:
            waits = (await load(repository, run.id)).waits.values()
            timers = [it.due_at for it in waits if it.due_at is not None and not it.pending]
            if max(timers, default=0) > time.time() + 0.5:
                await run.cancel()
        return finishing.result()
    finally:
        finishing.cancel()


@asynccontextmanager
async def target(only=None):
    """With `only`, it damages just the Runs of that name."""
    runs = [it for it in await samples() if only in (None, it[0].agent)]
    bindings = {info.run_id: binding_of(info, commits[0][0]) for info, commits in runs}

    async def attempt(random):
        info, commits = random.choice(runs)
        source = random.choice([commits, random.choice(runs)[1]])
        donor = [event for batch, _ in source for event in batch[2]]
        build = newer_scenes.BUILDERS[info.agent]
        repository, version = MemoryRepository(), random.choice([0, 0, 2])
        agent, on_change = build(repository, []), random.choice(["refuse", "adopt", "adopt"])
        if is_agent := not isinstance(agent, Workflow):
            agent = agent.replace(on_change=on_change, version=version)
        async with agent:
            await store(random, repository, info, commits, donor, bindings[info.run_id])
            await read(repository, run := await Run.open(repository, info.run_id), info.session)
            await agent.stranded()
            if random.random() < 0.2:
                await run.cancel()
            run = await agent.resume(run.id)
            if random.random() < 0.2:
                with suppress(PurraError):
                    await run.steer("hi")
            if (await finish(repository, run)).status != "completed" and random.random() < 0.7:
                await finish(repository, run := await agent.retry(run.id))
            if random.random() < 0.2 and is_agent:
                await finish(repository, run := await agent.fork(run.id))
            if random.random() < 0.3:
                await finish(repository, run := await agent.undo(run.id))
            await run.result()

    yield attempt
