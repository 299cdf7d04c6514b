"""What the processes do: workers drive Runs, and hosts submit, follow and decide them."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from purra import Budgets, PurraError, Run
from tests.simulation.agents import build_agent
from tests.simulation.link import Link, LinkWithTimers
from tests.simulation.store import name_in

_ASKING = ("approval.requested", "input.requested", "tool.uncertain")
_TOO_LATE = ("already_decided", "not_pending", "run_ended")
_NO_RETRY = ("outcome_uncertain", "run_completed", "session_moved_on", "config_mismatch")


@dataclass
class Decision:
    """A host's request about the named call or Run, which may never be acknowledged."""

    verb: str
    name: str
    run_id: str
    value: object
    host: object
    asked_at: float
    acknowledged_at: float | None = None


@dataclass
class Retried:
    """What a host was told when it asked to retry a Run: the new Run's id, or an error's code."""

    origin: str
    host: object
    asked_at: float
    answered_at: float
    run_id: str | None = None
    code: str | None = None


class Service:
    """One life of a process. After a crash or a stop, a successor takes its place."""

    def __init__(self, world, number, life=1):
        self.world, self.number, self.life = world, number, life
        self.process = world.new_process(f"{type(self).__name__.lower()}{number}.{life}")
        self.process.release = world.releases[-1]
        link = Link if "plain store" in world.scenario.features else LinkWithTimers
        self.link = link(world, self.process)
        self.agent = None
        self.tasks = []
        world.services.append(self)
        self.process.call_later(0, self._boot)

    def _boot(self):
        self.agent = build_agent(self.world, self.link, self.process.release)
        self.begin()

    def begin(self):
        raise NotImplementedError

    def start(self, function, *args):
        if self.process.open:
            self.tasks.append(asyncio.create_task(function(*args)))

    def replace(self):
        type(self)(self.world, self.number, self.life + 1)

    async def stop(self, cancel_first):
        """Close the Agent, with or without first cancelling the tasks that use it."""
        if cancel_first:
            await self._cancel_tasks()
        await self.agent.aclose()
        await self._cancel_tasks()
        self.world.log("has closed")

    async def _cancel_tasks(self):
        if running := [task for task in self.tasks if not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.wait(running)


class Worker(Service):
    def begin(self):
        self.start(self._work)

    async def _work(self):
        await self.agent.work(concurrency=self.world.scenario.concurrency)


class Host(Service):
    """Submits its share of the Runs, and decides whatever any Run waits for."""

    # How many retries it has yet to ask for.
    retries_due = 0

    def begin(self):
        self._deciding = set()
        scenario = self.world.scenario
        for job in scenario.jobs[self.number :: scenario.hosts]:
            self.start(self._see_through, job)
        self.start(self._poll)

    async def _retry(self, function, *args):
        """Call until the store answers, as the docs tell a host to."""
        while True:
            try:
                return await function(*args)
            except PurraError as error:
                if error.code == "closed" and not self.process.open:
                    raise asyncio.CancelledError from None
                if error.code not in ("storage_failed", "session_busy"):
                    raise
            await asyncio.sleep(self.world.random.uniform(0.2, 1.0))

    async def _see_through(self, job):
        world = self.world
        await asyncio.sleep(job.at_s if self.life == 1 else 0)
        if job.name in world.refused and "deploy" in world.scenario.features:
            return  # though its release might take the Run
        try:
            run = await self._retry(self._submit, job)
        except PurraError as error:
            world.log(f"is refused {job.name}: {error.code}")
            world.refused[job.name] = error.code
            return
        world.submitted[job.name] = world.now
        await self._watch(run)

    async def _watch(self, run):
        world = self.world
        if world.chance(0.8):
            seen = []
            world.seen.append((run.id, private := world.chance(0.3), seen))
            await self._retry(self._follow, run, private, seen)
            return
        try:
            while not (await self._retry(run.wait)).ended:
                await asyncio.sleep(1)
        except PurraError as error:
            adopter = world.store.custody[world.store.names[run.id]].release
            if error.code != "invalid_output" or adopter.typed == self.process.release.typed:
                raise

    def retry_later(self, delay_s, run_id):
        self.retries_due += 1
        self.process.call_later(delay_s, self.start, self._retry_run, run_id)

    async def _retry_run(self, origin):
        world, random = self.world, self.world.random
        tight = Budgets(random.randint(20, 300), max_model_calls=random.randint(2, 20))
        budgets = random.choice([None, None, None, Budgets(None), Budgets(5000), tight])
        asked = partial(Retried, origin, self.process, world.now)
        world.log(f"asks to retry {world.store.label(origin)} with {budgets}")
        try:
            run = await self._retry(partial(self.agent.retry, origin, budgets=budgets))
        except PurraError as error:
            if error.code not in _NO_RETRY:
                raise
            world.log(f"may not retry {world.store.label(origin)}: {error.code}")
            world.retried.append(asked(world.now, code=error.code))
            if error.code == "outcome_uncertain":
                self.retry_later(random.uniform(1, 4), origin)
            return
        finally:
            self.retries_due -= 1
        world.retried.append(asked(world.now, run.id))
        if world.chance(0.5):
            await self._watch(run)

    async def _or_open(self, handle, run_id):
        """Await a handle from the Agent. If that is of the wrong release, do without it."""
        try:
            return await handle
        except PurraError as error:
            if error.code != "config_mismatch" or len(self.world.releases) == 1:
                raise
        return await Run.open(self.link, run_id)

    async def _submit(self, job):
        handle = self.agent.submit(
            job.name,
            run_id=job.name,
            budgets=job.budgets,
            session=job.session,
            planning_mode="planned" if job.planned else "reactive",
            start=job.drive,
        )
        return await self._or_open(handle, job.name)

    async def _follow(self, run, private, seen):
        after = seen[-1].seq if seen else 0
        async with aclosing(run.events(after=after, private=private)) as events:
            async for event in events:
                seen.append(event)
                if event.kind in _ASKING:
                    self.start(self._look)

    async def _poll(self):
        while True:
            await asyncio.sleep(self.world.random.uniform(1, 4))
            await self._look()

    async def _look(self):
        for item in await self._retry(self.link.pending):
            if (item.run_id, item.call_id) not in self._deciding:
                self._deciding.add((item.run_id, item.call_id))
                self.start(self._attend, item)

    async def _attend(self, item):
        world, scenario = self.world, self.world.scenario
        name = name_in(item.arguments)
        # A slow person shows whether an uncertain write would have settled by itself.
        slow = item.kind == "uncertain" and world.chance(0.25)
        await asyncio.sleep(scenario.lease_s + 4 if slow else scenario.duration_s())
        verb = {"uncertain": "reconcile", "input": "answer"}.get(item.kind)
        verb = verb or ("approve" if scenario.calls[name].approve else "reject")
        await self.decide(verb, name, item.run_id, item.call_id)
        self._deciding.remove((item.run_id, item.call_id))

    async def decide(self, verb, name, run_id, *call_id):
        try:
            await self._retry(self._decide_once, verb, name, run_id, *call_id)
        except PurraError as error:
            if error.code not in _TOO_LATE:
                raise
            self.world.log(f"is too late to {verb} {name}: {error.code}")
            self.world.count("outcome", "decision came too late")

    async def _decide_once(self, verb, name, run_id, *call_id):
        world = self.world
        run = await self._handle(run_id)
        values = [f"answer from {self.process.name}"] if verb == "answer" else []
        if verb == "reconcile":
            while world.ledger.thread_is_running(name):
                await asyncio.sleep(0.5)
            values = [world.ledger.look_up(name)]
        value, root_id = values[0] if values else None, run_id.partition(".")[0]
        decision = Decision(verb, name, root_id, value, self.process, world.now)
        world.decisions.append(decision)
        world.log(f"asks to {verb} {name} {values or ''}")
        await getattr(run, verb)(*call_id, *values)
        decision.acknowledged_at = world.now

    async def _handle(self, run_id):
        if "." not in run_id and self.world.chance(0.4):
            return await self._or_open(self.agent.resume(run_id), run_id)
        return await Run.open(self.link, run_id)


def open_hosts(world):
    return [it for it in world.services if isinstance(it, Host) and it.process.open]
