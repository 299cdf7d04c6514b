"""What the processes do: workers drive Runs, and hosts submit, follow and decide them."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from purra import Budgets, PurraError, Run
from tests.simulation import chat, decisions, invocations, undos
from tests.simulation.link import FullLink, Link
from tests.simulation.prices import draw_ceiling
from tests.simulation.releases import MISMATCHES

_ASKING = ("approval.requested", "input.requested", "tool.uncertain")
_NO_RETRY = ("outcome_uncertain", "run_completed", "session_moved_on", "config_mismatch")
_NO_RETRY += ("already_forked", "run_active", "usage_unavailable", "already_undone", "retry_unsafe")
_NO_RETRY += ("already_retried", "workflow_changed")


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
        link = Link if "plain store" in world.scenario.features else FullLink
        self.link = link(world, self.process)
        self.agent = None
        self.tasks = []
        world.services.append(self)
        self.process.call_later(0, self._boot)

    def _boot(self):
        self.agent = self.world.build(self.link, self.process.release)
        self.begin()

    def begin(self):
        raise NotImplementedError

    def start(self, function, *args):
        if self.process.open:
            self.tasks.append(asyncio.create_task(function(*args)))

    def replace(self):
        if not self.world.is_closing:  # or a new host could repeat a request that nobody serves
            type(self)(self.world, self.number, self.life + 1)

    async def stop(self, cancel_first):
        """Close the Agent, with or without first cancelling the tasks that use it."""
        if cancel_first:
            await self._cancel_tasks()
        await self.agent.aclose()
        await self.after_closing()
        self.world.log("has closed")

    async def after_closing(self):
        await self._cancel_tasks()

    async def _cancel_tasks(self):
        if running := [task for task in self.tasks if not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.wait(running)


class Worker(Service):
    def begin(self):
        self.start(self._work)

    async def stop(self, cancel_first):
        if cancel_first and self.world.scenario.has("second cancel"):
            await self._cancel_twice()
        await super().stop(cancel_first)

    async def _cancel_twice(self):
        """As a second Ctrl-C does, this must stop even the writes, whatever else is in flight."""
        for worker in [task for task in self.tasks if task.cancel()]:
            await asyncio.sleep(0)
            drivers = [it for it in self.process.tasks if it.get_name() == "purra driver"]
            if worker.cancel():
                self.process.hurried_at = self.world.now
                self.world.count("outcome", "second cancel")
                await asyncio.wait([worker])
                if not all(it.done() or it.cancelling() for it in drivers):
                    self.world.fail("second_cancel", "A driver was left to finish its writes.")

    async def after_closing(self):
        """Close the store at once, as `async with repository, agent` does. `work` then returns."""
        self.link.closed = True
        for task in self.tasks:
            if not task.cancelled():
                await task

    async def _work(self):
        await self.agent.work(concurrency=self.world.scenario.concurrency)


class Host(Service):
    """Submits its share of the Runs, and decides whatever any Run waits for."""

    # How many of the things given to `do_later` it has yet to finish.
    errands = 0

    def begin(self):
        self._deciding = set()
        scenario = self.world.scenario
        for job in scenario.jobs:
            # Each host sends these, as when a client repeats a request through a load balancer.
            if job.if_busy != "refuse" or job in scenario.jobs[self.number :: scenario.hosts]:
                self.start(self._see_through, job)
        self.start(self._poll)
        if scenario.quotas and scenario.has("invoke") and len(self.world.invocations) < 5:
            for _ in range(2):
                self.do_later(self.world.random.uniform(0, 3), invocations.invoke, self)
        if scenario.session and scenario.has("if_busy", "steering", "forks"):
            self.start(chat.reload_page, self, scenario.session)

    def start(self, function, *args):
        """A host gives up on a Run that has been deleted."""

        async def unless_deleted():
            try:
                await function(*args)
            except PurraError as error:
                if error.code != "unknown_run" or not self.world.store.deleted:
                    raise

        super().start(unless_deleted)

    async def until_answered(self, function, *args):
        """Call until the store answers, as the docs tell a host to."""
        while True:
            try:
                return await function(*args)
            except PurraError as error:
                if error.code == "closed" and not self.process.open:
                    raise asyncio.CancelledError from None
                if error.code not in ("storage_failed", "session_busy", "hook_failed"):
                    raise
            await asyncio.sleep(self.world.random.uniform(0.2, 1.0))

    async def _see_through(self, job):
        world = self.world
        while job.after and job.after not in world.submitted | world.refused:
            await asyncio.sleep(0.3)
        while job.name == world.scenario.follow_up and not world.undo_requests:
            if world.now > world.faults.quiet_from:
                break
            await asyncio.sleep(0.2)
        await asyncio.sleep(job.at_s if self.life == 1 else 0)
        if job.name in world.refused and "deploy" in world.scenario.features:
            return  # though its release might take the Run
        try:
            run = await self.until_answered(self._submit, job)
        except PurraError as error:
            world.log(f"is refused {job.name}: {error.code}")
            world.refused[job.name] = error.code
            return
        world.submitted[job.name] = world.now
        if job.if_busy != "refuse" and world.chance(0.4):  # as if the answer had been lost
            delay_s = world.random.uniform(0, 2 * world.scenario.lease_s)
            self.do_later(delay_s, self._send_again, job)
        await self.watch(run)

    async def _send_again(self, job):
        try:
            await self.until_answered(self._submit, job)
        except PurraError as error:
            if error.code != "usage_unavailable":  # its release may have another sub-agent
                raise

    async def watch(self, run):
        """A handle whose Workflow has changed gives way to one with no code."""
        try:
            await self._watch(run)
        except PurraError as error:
            if error.code != "workflow_changed" or len(self.world.releases) == 1:
                raise
            await self._watch(await self.until_answered(Run.open, self.link, run.id))

    async def _watch(self, run):
        world = self.world
        if world.chance(0.8):
            seen = []
            world.seen.append((run.id, private := world.chance(0.3), seen))
            await self.until_answered(self._follow, run, private, seen)
            return
        try:
            await self.until_ended(run)
        except PurraError as error:
            adopter = world.store.custody[world.store.names[run.id]].release
            if error.code != "invalid_output" or adopter.typed == self.process.release.typed:
                raise

    async def until_ended(self, run):
        while not (snapshot := await self.until_answered(run.wait)).ended:
            await asyncio.sleep(1)
        return snapshot

    def do_later(self, delay_s, function, *args):
        """Start something that the history must not end without."""

        async def errand():
            try:
                await function(*args)
            finally:
                self.errands -= 1

        self.errands += 1
        self.process.call_later(delay_s, self.start, errand)

    async def retry(self, origin):
        world, random = self.world, self.world.random
        if world.scenario.is_undo(world.store.names[origin]):
            await undos.undo(self, origin)
            return
        tight = Budgets(random.randint(20, 300), max_model_calls=random.randint(2, 20))
        budgets = random.choice([None, None, None, Budgets(None), Budgets(5000), tight])
        if budgets and world.scenario.has("ceilings") and world.chance(0.7):
            budgets = replace(budgets, max_cost=draw_ceiling(random))
        asked = partial(Retried, origin, self.process, world.now)
        world.log(f"asks to retry {world.store.label(origin)} with {budgets}")
        try:
            run = await self.until_answered(partial(self.agent.retry, origin, budgets=budgets))
        except PurraError as error:
            if error.code not in _NO_RETRY:
                raise
            world.log(f"may not retry {world.store.label(origin)}: {error.code}")
            world.retried.append(asked(world.now, code=error.code))
            if error.code == "outcome_uncertain":
                self.do_later(random.uniform(1, 4), self.retry, origin)
            return
        world.retried.append(asked(world.now, run.id))
        if world.chance(0.5):
            self.start(self.watch, run)

    async def _or_open(self, handle, run_id):
        """Await a handle from the Agent. If that is of the wrong release, do without it."""
        try:
            return await handle
        except PurraError as error:
            if error.code not in MISMATCHES or len(self.world.releases) == 1:
                raise
        steered = self.world.store.messages.get(run_id)
        return await Run.open(self.link, steered[0].run_id if steered else run_id)

    async def _submit(self, job):
        return await self._or_open(chat.submit(self, job), job.name)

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
        for item in await self.until_answered(self.link.pending):
            if (item.run_id, item.call_id) not in self._deciding:
                self._deciding.add((item.run_id, item.call_id))
                self.start(self._attend, item)

    async def _attend(self, item):
        await decisions.attend(self, item)
        self._deciding.remove((item.run_id, item.call_id))

    async def handle(self, run_id, share_with_agent):
        if "." not in run_id and self.world.chance(share_with_agent):
            return await self._or_open(self.agent.resume(run_id), run_id)
        return await Run.open(self.link, run_id)


def open_hosts(world):
    return [it for it in world.services if isinstance(it, Host) and it.process.open]
