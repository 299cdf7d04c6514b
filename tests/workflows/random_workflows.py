"""Random workflows: a generator, an interpreter, and a stand-in for `flow` that has no engine.

A workflow is a tree of `Node`s. Each is given the result of the one before it, so one wrong result
changes all that follow. A *place* names one visit to a node, and a write is made once for each.

Whether a branch gets far before it is canceled is a matter of timing. Its places have a "?", and
neither the result nor the effects that are compared depend on them.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, cast
from zlib import crc32

from purra import (
    Agent,
    Budgets,
    Flow,
    Happened,
    ModelError,
    ModelRequest,
    NotHappened,
    Pending,
    Run,
    ToolContext,
    ToolError,
    Workflow,
    tool,
)
from purra.testing import ScriptedModel, call
from purra.testing.scripted import Reply

READS = "step", "read", "sleep"
WRITES = "write", "ticket", "confirm", "agent", "asking agent"
MAY_FAIL = "step", "read", "write", "confirm", "agent"
SERIAL = "sequence", "sequence", "branch", "loop", "except", "finally"
PARALLEL = "gather", "gather all", "group", "race"


@dataclass(frozen=True)
class Node:
    kind: str
    children: tuple["Node", ...] = ()
    fails: bool = False
    may_be_canceled: bool = False

    @property
    def may_fail(self) -> bool:
        inner = self.children[1:] if self.kind == "except" else self.children
        return self.fails or any(it.may_fail for it in inner)

    def __str__(self) -> str:
        inner = f"({', '.join(map(str, self.children))})" if self.children else ""
        return f"{'?' * self.may_be_canceled}{self.kind}{'!' * self.fails}{inner}"


# The generator


@dataclass(frozen=True)
class Generator:
    dice: random.Random
    undoes: bool
    writes: bool = True
    fails: bool = True

    def node(self, size: int) -> Node:
        """A tree with `size` leaves."""
        if size == 1:
            return self._leaf()
        kind = self.dice.choice(SERIAL + PARALLEL)
        if kind in PARALLEL:
            # What an undo covers would depend on how far the other branches had come.
            return replace(self, undoes=False)._parallel(kind, self._split(size, 3))
        if kind == "loop":
            return Node(kind, (self.node(size // 2),))
        first, second = self._split(size, 2)
        before = replace(self, fails=True) if kind == "except" else self
        after = replace(self, fails=False) if kind == "finally" else self
        return Node(kind, (before.node(first), after.node(second)))

    def _leaf(self) -> Node:
        kind = self.dice.choice(READS + WRITES * self.writes + ("undo",) * self.undoes * 2)
        return Node(kind, fails=self.fails and kind in MAY_FAIL and self.dice.random() < 0.25)

    def _parallel(self, kind: str, sizes: list[int]) -> Node:
        if kind == "gather all":
            return Node(kind, tuple(map(self.node, sizes)))
        safe = replace(self, fails=False)
        if kind == "race":
            return Node(kind, tuple(replace(safe.node(it), may_be_canceled=True) for it in sizes))
        first = self.node(sizes[0])
        if first.may_fail and kind == "gather":
            safe = replace(safe, writes=False)  # they would be left running, past any undo
        branches = [replace(safe.node(it), may_be_canceled=first.may_fail) for it in sizes[1:]]
        branches.insert(self.dice.randrange(len(sizes)), first)
        return Node(kind, tuple(branches))

    def _split(self, size: int, most: int) -> list[int]:
        cuts = sorted(self.dice.sample(range(1, size), self.dice.randrange(1, min(size, most))))
        return [end - start for start, end in zip([0, *cuts], [*cuts, size], strict=True)]


def generate(seed: int, *, undoes: bool) -> Node:
    dice = random.Random(seed)
    generator = Generator(dice, undoes)
    body = generator.node(dice.randint(3, 9))
    if body.may_fail and dice.random() < 0.8:
        return Node("except", (body, Node("undo" if undoes else "write")))
    return Node("sequence", (body, Node("undo"))) if undoes and dice.random() < 0.3 else body


# What the steps act on


def mix(*parts: object) -> str:
    """Text that reads as a number, which a careless replay would give back as one."""
    return str(crc32(repr(parts).encode()))


@dataclass
class World:
    """It never refuses a repeat, so a write that is made twice shows twice."""

    broken: str | None = None  # the place whose step fails until it is mended
    writes: list[tuple[str, str]] = field(default_factory=list)
    undone: list[str] = field(default_factory=list)
    reads: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    tickets: int = 0

    def reset(self) -> None:
        vars(self).update(vars(World()))

    @property
    def standing(self) -> list[str]:
        return [place for place, _ in self.writes if place not in self.undone]

    @property
    def effects(self) -> tuple[list[tuple[str, str]], list[str]]:
        """The writes and undos that do not depend on timing."""
        writes = sorted(it for it in self.writes if "?" not in it[0])
        return writes, sorted(it for it in self.undone if "?" not in it)

    @property
    def repeats(self) -> list[str]:
        made = Counter(place for place, _ in self.writes) | Counter(self.undone)
        return [place for place, times in made.items() if times > 1]

    async def begin(self, place: str) -> None:
        """Take an uneven time, so that steps end in another order than they began."""
        for _ in range(int(mix(place)) % 4 * 6):
            await asyncio.sleep(0)
        if place.endswith("!") or place == self.broken:
            raise ToolError(f"{place} failed")


async def look(world: World, place: str, value: str, turn: int = 0) -> str:
    world.reads[place] += 1
    await world.begin(place)
    return mix("look", place, value)


async def take_ticket(world: World) -> int:
    """Each request is the same and each result is new, as with `uuid4`."""
    world.tickets += 1
    return world.tickets


async def count_standing(world: World) -> int:
    return len(world.standing)


async def put(world: World, place: str, value: str, key: str = "") -> str:
    await world.begin(place)
    world.writes.append((place, value))
    world.keys.add(key)
    return mix("put", place, value)


async def take_back(
    ctx: ToolContext[World], result: str, place: str, value: str, turn: int = 0
) -> None:
    world = ctx.deps
    if (world.standing[-1:], result) != ([place], mix("put", place, value)):
        world.faults.append(f"{place} is undone with {result!r}, while {world.standing} stand")
    world.undone.append(place)


async def check(
    ctx: ToolContext[World], place: str, value: str, turn: int = 0
) -> Happened | NotHappened:
    has_happened = ctx.idempotency_key in ctx.deps.keys
    return Happened(mix("put", place, value)) if has_happened else NotHappened()


@tool(policy="read")
async def read(ctx: ToolContext[World], place: str, value: str, turn: int = 0) -> str:
    return await look(ctx.deps, place, value)


@tool(policy="write", reconcile=check, undo=take_back)
async def write(ctx: ToolContext[World], place: str, value: str, turn: int = 0) -> str:
    return await put(ctx.deps, place, value, ctx.idempotency_key)


@tool(policy="confirm", reconcile=check, undo=take_back)
async def confirm(ctx: ToolContext[World], place: str, value: str, turn: int = 0) -> str:
    """It would succeed at a failing place, where it is the host that must reject it."""
    return await put(ctx.deps, place.rstrip("!"), value, ctx.idempotency_key)


def clerk_of(world: World) -> Agent[str]:
    """An agent that makes one write, and then fails if its place does."""

    def reply(request: ModelRequest) -> Reply:
        name, place, value = next(it for it in request.messages if it.role == "user").text.split()
        if request.messages[-1].role == "user":
            return call(name, place=f"{place}/clerk", value=value)
        if place.endswith("!") or place == world.broken:
            return ModelError("provider_error", f"{place} failed", retryable=False)
        return mix("clerk", place, value)

    model = ScriptedModel(reply)
    return Agent(model, name="clerk", tools=[write, confirm], response_presentation="direct")


async def decide(world: World, run: Run[Any], item: Pending) -> None:
    place = item.arguments["place"]
    if item.kind == "uncertain":
        # A write's own `check` is not asked about its undo, nor once its agent is canceled.
        is_undo = item.call_id.startswith("undo-")
        has_happened = place in (world.undone if is_undo else dict(world.writes))
        result = mix("put", place, item.arguments["value"])
        await run.reconcile(item.call_id, Happened(result) if has_happened else NotHappened())
    elif place.endswith("!"):
        await run.reject(item.call_id)
    else:
        await run.approve(item.call_id)


# The interpreter


class Planned(Exception):
    """A failure that the generator put there. The workflow catches no other."""


class Interpreter:
    """With `counts_turns`, each request says how many came before it in any branch.

    No result depends on that, but a replay in another order would then block the Run.
    """

    def __init__(self, flow: Flow[World], clerk: Agent[str], counts_turns: bool) -> None:
        self._flow, self._clerk = flow, clerk
        self._turns = count(step=int(counts_turns))
        self.passed: list[str] = []  # the places that could have failed, and did not

    async def play(self, node: Node, place: str, value: str) -> str:
        place += "?" * node.may_be_canceled
        if node.children:
            return await (self._parallel if node.kind in PARALLEL else self._serial)(
                node, place, value
            )
        try:
            result = await self._leaf(node.kind, place + "!" * node.fails, value)
        except ToolError as error:
            if node.fails:
                raise Planned(f"{place} {error.code}") from error
            raise
        if node.kind not in ("sleep", "undo") and "?" not in place:
            self.passed.append(place)
        return mix(result)

    async def _leaf(self, kind: str, place: str, value: str) -> object:
        flow, turn = self._flow, next(self._turns)
        match kind:
            case "step":
                return await flow.step(look, flow.deps, place, value, turn)
            case "read" | "write" | "confirm":
                chosen = {"read": read, "write": write, "confirm": confirm}[kind]
                return await flow.call(chosen, place, value, turn)
            case "ticket":
                return await flow.call(write, place, value, await flow.step(take_ticket, flow.deps))
            case "agent" | "asking agent":
                name = "write" if kind == "agent" else "confirm"
                return await flow.run(self._clerk, f"{name} {place} {value}")
            case "sleep":
                await flow.sleep(3600 * (1 + int(value) % 2))
                return value
            case _:
                await flow.undo()
                return value, await flow.step(count_standing, flow.deps)

    async def _serial(self, node: Node, place: str, value: str) -> str:
        def child(index: int, given: str) -> Awaitable[str]:
            return self.play(node.children[index % len(node.children)], f"{place}.{index}", given)

        match node.kind:
            case "branch":
                return await child(int(value) % 2, value)
            case "except":
                try:
                    return await child(0, value)
                except Planned as failure:
                    return await child(1, mix(str(failure)))
            case "finally":
                try:
                    result = await child(0, value)
                finally:
                    last = await child(1, value)
                return mix(result, last)
            case _:
                for index in range(2 + int(value) % 2 if node.kind == "loop" else 2):
                    value = await child(index, value)
                return value

    async def _parallel(self, node: Node, place: str, value: str) -> str:
        def start(create: Callable[[Any], asyncio.Task[str]]) -> list[asyncio.Task[str]]:
            branches = enumerate(node.children)
            return [create(self.play(it, f"{place}.{index}", value)) for index, it in branches]

        results: Sequence[str | BaseException] = ()
        match node.kind:
            case "gather":
                results = await asyncio.gather(*start(asyncio.create_task))
            case "gather all":
                results = await asyncio.gather(*start(asyncio.create_task), return_exceptions=True)
            case "group":
                try:
                    async with asyncio.TaskGroup() as group:
                        tasks = start(group.create_task)
                    results = [it.result() for it in tasks]
                except ExceptionGroup as errors:
                    if errors.split(Planned)[1]:
                        raise
                    results = errors.exceptions
            case _:
                await _race(start(asyncio.create_task))
        failures = [it for it in results if isinstance(it, BaseException)]
        if failures:
            raise min(failures, key=lambda it: isinstance(it, Planned))
        return mix(value, *results)


async def _race(tasks: list[asyncio.Task[str]]) -> None:
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def workflow_of(root: Node, world: World, *, counts_turns: bool) -> Workflow[str, str]:
    clerk = clerk_of(world)

    async def play(flow: Flow[World], value: str) -> str:
        return await Interpreter(flow, clerk, counts_turns).play(root, "0", value)

    tools, budgets = [read, write, confirm], Budgets(None, max_model_calls=None)
    return Workflow(play, tools=tools, agents=[clerk], deps=world, budgets=budgets)


# The oracle


class PlainFlow:
    """Takes each step at once, and keeps no journal."""

    def __init__(self) -> None:
        self.deps = World()

    async def step(self, function: Callable[..., Awaitable[object]], *arguments: object) -> object:
        try:
            return await function(*arguments)
        except ToolError:
            raise _failure("tool_error") from None

    async def call(self, chosen: object, place: str, value: str, turn: int) -> object:
        if chosen is confirm and place.endswith("!"):
            raise _failure("rejected")
        return await self.step(look if chosen is read else put, self.deps, place, value)

    async def run(self, agent: object, task: str) -> str:
        _, place, value = task.split()
        await put(self.deps, f"{place}/clerk", value)
        if place.endswith("!"):
            raise _failure("child_failed")
        return mix("clerk", place, value)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(0)

    async def undo(self) -> None:
        self.deps.undone += reversed(self.deps.standing)


def _failure(code: str) -> ToolError:
    error = ToolError("It failed.")
    error.code = code
    return error


@dataclass(frozen=True)
class Expected:
    output: str | None  # None if the function raises
    world: World
    passed: list[str]


async def ask_oracle(root: Node, value: str) -> Expected:
    flow, others = PlainFlow(), asyncio.all_tasks()
    interpreter = Interpreter(cast(Flow[World], flow), clerk_of(flow.deps), counts_turns=False)
    try:
        output = await interpreter.play(root, "0", value)
    except Planned:
        output = None
    await asyncio.gather(*asyncio.all_tasks() - others, return_exceptions=True)
    return Expected(output, flow.deps, interpreter.passed)
