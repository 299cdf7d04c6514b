"""The workflow's function. It follows its Run's outline, and records what it asks and is given."""

import asyncio
import json
from dataclasses import dataclass
from zlib import crc32

from purra import ToolError
from tests.simulation.hooks import InjectedError
from tests.simulation.process import Thread

# What a changed function adds to a sleep, and to the name of a step that it puts before a call.
LONGER_S, GUARD = 0.0005, " guard"


@dataclass
class Asked:
    """`label` is the name in the request, and `known` is how many results had come before."""

    label: str
    at: float
    known: int


@dataclass
class Result:
    """What the function was given for a step: a value, or with a `code`, the text of a failure."""

    step: object
    label: str
    code: str | None
    value: object
    at: float


class Execution:
    """One call of the function, in a driver or in a replay that only checks it."""

    def __init__(self, world, flow, root, release, tools, agent):
        self._world, self._flow, self._tools, self._agent = world, flow, tools, agent
        self.root, self.process, self.began = root, world.loop.process, world.now
        self.release, self.asked, self.results = release, [], []
        self.output = self.error = None
        self._canceled = []

    async def play(self):
        self.process.adopt(asyncio.current_task())
        try:
            await self._do(self._world.scenario.outlines[self.root])
        except Exception as error:
            self.error = error
            raise
        self.output = self._story()
        return self.output

    def _story(self):
        """It differs if any result does, or if results or cancels came in another order."""
        results = (f"{it.step.name}={_number(it.code or it.value)}" for it in self.results)
        return " ".join([*results, *self._canceled])

    def _do(self, part):
        return getattr(self, f"_{part.kind.replace(' ', '_')}")(*part.parts or [part])

    # Steps

    async def _take(self, step, label, request):
        world = self._world
        self.asked.append(Asked(label, world.now, len(self.results)))
        try:
            value = await request
        except asyncio.CancelledError:
            self._canceled.append(step.name)
            raise
        except ToolError as error:
            self.results.append(Result(step, label, error.code, str(error), world.now))
            raise
        self.results.append(Result(step, label, None, value, world.now))
        return value

    def _is_changed(self, step):
        return self.release.changes(step.name)

    def _read(self, step, label, *arguments):
        function = _reader(self._world, step.name, label)
        return self._take(step, label, self._flow.step(function, *arguments))

    async def _call(self, step):
        if self._is_changed(step):
            await self._read(step, step.name + GUARD)
        call = step.call
        await self._take(step, step.name, self._flow.call(self._tools[call.tool], call.argument))

    async def _run(self, step):
        if self._is_changed(step):
            await self._read(step, step.name + GUARD)
        await self._take(step, step.name, self._flow.run(self._agent, step.name))

    async def _step(self, step):
        return await self._read(step, step.name, self._is_changed(step))

    async def _draw(self, step):
        """As for a new id, each of these makes the same request."""
        await self._read(step, "draw")

    async def _note(self, step):
        """A replay that gives other results, or the same in another order, blocks the Run here."""
        await self._read(step, step.name, self._is_changed(step), self._story())

    async def _sleep(self, step):
        seconds = step.seconds + LONGER_S * self._is_changed(step)
        await self._take(step, step.name, self._flow.sleep(seconds))

    async def _undo(self, step):
        await self._take(step, "undo", self._flow.undo())

    async def _bug(self, _):
        raise InjectedError("A bug in the function.")

    # Blocks

    async def _sequence(self, *parts):
        for part in parts:
            await self._do(part)

    async def _branch(self, step, *sides):
        await self._do(sides[_number(await self._step(step)) % 2])

    async def _loop(self, step, *rounds):
        await self._sequence(*rounds[: 1 + _number(await self._step(step)) % len(rounds)])

    async def _insist(self, step):
        """It makes the same request up to three times."""
        for _ in range(2):
            try:
                return await self._do(step)
            except ToolError:
                continue
        return await self._do(step)

    async def _gather(self, *parts):
        await asyncio.gather(*map(self._start, parts))

    async def _gather_all(self, *parts):
        await asyncio.gather(*map(self._start, parts), return_exceptions=True)

    async def _group(self, *parts):
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(self._do(part))

    async def _race(self, *parts):
        """With three, it also waits for the losers to clean up."""
        tasks = [self._start(it) for it in parts]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if len(tasks) == 3:
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _background(self, part):
        self._start(part)

    def _start(self, part):
        task = asyncio.create_task(self._do(part))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _except(self, body, handler):
        try:
            await self._do(body)
        except (ToolError, ExceptionGroup):
            await self._do(handler)

    async def _finally(self, body, cleanup):
        try:
            await self._do(body)
        finally:
            await self._do(cleanup)

    async def _batch(self, *rows):
        errors = []
        for row in rows:
            try:
                await self._do(row)
            except ToolError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def _saga(self, *parts):
        *body, undo = parts
        try:
            await self._sequence(*body)
        except Exception:
            await self._do(undo)
            raise


def _number(value):
    return crc32(json.dumps(value, default=repr).encode()) % 1000


def _reader(world, step, label):
    """A function for `flow.step`, whose every result is new. Some run on a thread."""

    def result():
        world.reads += 1
        world.faults.moment("read ended", world.loop.process, step)
        if world.chance(world.scenario.step_error_rate):
            raise world.random.choice([ToolError, InjectedError])(f"Failure {world.reads}.")
        return f"value {world.reads}"

    async def awaited(*_):
        world.faults.model_called(step.partition("/")[0])  # which kills a poisoned Run's process
        with world.working(step):
            await asyncio.sleep(world.scenario.duration_s() * world.chance(0.7))
        return result()

    def plain(*_):
        with world.working(step):
            Thread.current().sleep(world.random.random() / 10)
        return result()

    function = plain if crc32(label.encode()) % 5 == 0 else awaited
    function.__name__ = label
    return function
