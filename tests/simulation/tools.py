"""The tools, and the ledger of the service that they write to. `ctx.deps` acts as the World."""

import asyncio
import json
import math
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from inspect import Parameter
from zlib import crc32

from purra import Happened, Later, NotHappened, Sleep, ToolError, tool
from tests.simulation.features import key_in
from tests.simulation.hooks import SECRET, InjectedError
from tests.simulation.process import Process, Thread
from tests.simulation.scenario import Call, root_of
from tests.simulation.store import Entry


@dataclass(eq=False)
class Attempt:
    """One run of a write's function. `claim` is the `tool.started` event that allowed it."""

    call: Call
    process: Process
    claim: Entry
    began: float
    ended: float = math.inf
    # One of "returned", "refused", "raised" and "cancelled", unless it never ended.
    outcome: str | None = None
    wrote_at: float | None = None
    receipt: str | None = None
    targeted: bool = False
    # Whether its tool was cancelled, and it went on.
    detached: bool = False
    # Its entry in `World.work`.
    work: object = None


@dataclass
class Given:
    """What a tool's function was called with. `tenant` is the one whose `deps` it had.

    An `undo` is also given the `result` of its write.
    """

    name: str
    argument: str
    unit: str | None
    key: str
    tenant: str | None
    at: float
    process: Process
    result: object = None


class Ledger:
    """The receiving service. It drops a repeated request only for an idempotent tool."""

    def __init__(self, world):
        self._world = world
        self.attempts, self.given = [], []
        # The times at which each call's tool returned `Later` or `Sleep`.
        self.delayed_at = {}
        self._receipts_by_key = {}

    def attempts_at(self, name):
        return [attempt for attempt in self.attempts if attempt.call.name == name]

    def entries(self, name):
        """The attempts that took effect."""
        return [attempt for attempt in self.attempts_at(name) if attempt.wrote_at]

    def look_up(self, name):
        entries = self.entries(name)
        return Happened(entries[0].receipt) if entries else NotHappened()

    def thread_is_running(self, name):
        return any(
            it.call.write.cannot_be_stopped and it.outcome is None and it.process.alive
            for it in self.attempts_at(name)
        )

    @contextmanager
    def attempt(self, name, began=None):
        world, process = self._world, self._world.loop.process
        claim = world.store.latest(root_of(name), kind="tool.started", call=name, process=process)
        attempt = Attempt(world.scenario.calls[name], process, claim, began or world.now)
        if claim is None or any(it.claim is claim for it in self.attempts):
            world.fail("written at most once", f"{name} began without a claim of its own")
        self.attempts.append(attempt)
        world.log(f"begins {name} ({attempt.call.tool})")
        attempt.targeted = world.faults.moment("write began", process, name)
        try:
            with world.working(name) as attempt.work:
                yield attempt
            attempt.outcome = "returned"
        except BaseException as error:
            outcomes = {ToolError: "refused", asyncio.CancelledError: "cancelled"}
            attempt.outcome = outcomes.get(type(error), "raised")
            raise
        finally:
            attempt.ended = world.now
            world.log(f"ends {name}: {attempt.outcome}")

    def write(self, attempt, key):
        world, call = self._world, attempt.call
        if call.refused and isinstance(call.delay, Later):
            return  # the service says so when it calls back
        if call.refused:
            raise ToolError(_with_secret(world, "The service refused."))
        if call.write.recovery != "idempotent" or key not in self._receipts_by_key:
            attempt.wrote_at = world.now
            receipt = f"receipt {self.attempts.index(attempt)} for {call.name}"
            if _is_lazy(call):  # the result is then the list of what its generator yields
                receipt = json.dumps(["prepared", receipt], separators=(",", ":"))
            self._receipts_by_key[key] = receipt
            world.log(f"WRITES {call.name}")
            world.faults.moment("write took effect", attempt.process, call.name)
        attempt.receipt = self._receipts_by_key[key]


def _is_lazy(call):
    """Whether the tool returns a generator, which has still to make the write. Half of them do."""
    may_be = call.write.style in ("async", "thread") and call.delay is None
    return may_be and crc32(call.name.encode()) % 2 == 0


def _called(ctx, argument, unit=None, result=None):
    """Note what a tool was given, and return the name of its call."""
    world = ctx.deps
    name, key = world.store.call_name(ctx.run_id, ctx.call_id), ctx.idempotency_key
    given = Given(name, argument, unit, key, world.tenant, world.now, world.loop.process, result)
    world.ledger.given.append(given)
    return name


def _with_secret(world, text):
    return text + SECRET * world.scenario.has("on_result")


def _returned(world, call, result):
    """What a tool returns: its result, or else the delay that the scenario has for it."""
    if call.delay:
        world.ledger.delayed_at.setdefault(call.name, []).append(world.now)
    if isinstance(call.delay, Later):
        return call.delay
    result = _with_secret(world, result)
    return Sleep(call.delay.seconds, result) if call.delay else result


def _maybe_raise(world, share=1.0):
    if world.chance(world.scenario.tool_error_rate * share):
        raise InjectedError(_with_secret(world, "A bug."))


def _write_steps(ctx, attempt):
    """Prepare, take effect, and go on for a while. It yields each time that it must sleep."""
    world = ctx.deps
    # A fault that is aimed at a write does most harm if the write is slow.
    slow = attempt.targeted and world.chance(0.6)
    yield world.scenario.long_duration_s() if slow else world.scenario.duration_s()
    _maybe_raise(world, 0.5)
    world.ledger.write(attempt, ctx.idempotency_key)
    if isinstance(attempt.call.delay, Later):
        world.races.result_is_ready(attempt.call, ctx.run_id, ctx.call_id)
    if world.chance(0.7):
        yield world.scenario.duration_s() / 2
    _maybe_raise(world, 0.5)


async def _sleep_through(steps):
    for seconds in steps:
        await asyncio.sleep(seconds)


async def _async_generator(ctx, name):
    with ctx.deps.ledger.attempt(name) as attempt:
        steps = _write_steps(ctx, attempt)
        await asyncio.sleep(next(steps))
        yield "prepared"
        await _sleep_through(steps)
        yield _with_secret(ctx.deps, json.loads(attempt.receipt)[1])


def _plain_generator(ctx, name):
    with ctx.deps.ledger.attempt(name, Thread.current().started_at) as attempt:
        yield
        steps = _write_steps(ctx, attempt)
        Thread.current().sleep(next(steps))
        yield "prepared"
        for seconds in steps:
            Thread.current().sleep(seconds)
        yield _with_secret(ctx.deps, json.loads(attempt.receipt)[1])


async def write_async(ctx, name: str):
    if _is_lazy(ctx.deps.scenario.calls[name]):
        return _async_generator(ctx, name)
    with ctx.deps.ledger.attempt(name) as attempt:
        work = _sleep_through(_write_steps(ctx, attempt))
        if attempt.call.write.style == "gather":
            await asyncio.gather(work, asyncio.sleep(0.01))
        elif attempt.call.write.style == "wait_for":
            await asyncio.wait_for(work, 1000)
        else:
            await work
    return _returned(ctx.deps, attempt.call, attempt.receipt)


async def write_detached(ctx, name: str):
    """As if a helper called `asyncio.to_thread`: cancelling the tool does not stop the work."""
    attempts = []

    async def work():
        with ctx.deps.ledger.attempt(name) as attempt:
            attempts.append(attempt)
            await _sleep_through(_write_steps(ctx, attempt))
        return _returned(ctx.deps, attempt.call, attempt.receipt)

    async def helper():
        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            for attempt in attempts:
                attempt.detached = True
                # The Run no longer waits for it, so no deadline counts the rest.
                attempt.work.ended = min(attempt.work.ended, ctx.deps.now)
            raise

    return await asyncio.wait_for(helper(), 1000)


def write_in_thread(ctx, name: str):
    if _is_lazy(ctx.deps.scenario.calls[name]):
        generator = _plain_generator(ctx, name)
        next(generator)  # the attempt begins with the call, even if no item is ever read
        return generator
    thread = Thread.current()
    with ctx.deps.ledger.attempt(name, thread.started_at) as attempt:
        for seconds in _write_steps(ctx, attempt):
            thread.sleep(seconds)
    return _returned(ctx.deps, attempt.call, attempt.receipt)


async def reconcile(ctx, name, unit=None):
    """Its answer is true when it looks, which is some time before the engine hears it."""
    world, name = ctx.deps, ctx.deps.store.call_name(ctx.run_id, ctx.call_id)
    if world.scenario.is_undo(name):
        world.fail("undos only undo", f"the write's reconcile was asked about {name}")
    with world.working(name):
        await asyncio.sleep(world.random.random() * 0.1)
        _maybe_raise(world, 0.3)
        verdict = None if world.chance(0.1) else world.ledger.look_up(name)
        world.log(f"reconcile of {name} finds {verdict}")
        await asyncio.sleep(world.scenario.duration_s() / 4)
    return Happened(_with_secret(world, verdict.result)) if type(verdict) is Happened else verdict


async def review(ctx, name, unit=None):
    return await ctx.deps.hooks.review("tool", ctx, name)


async def dedupe(name, unit=None):
    return key_in(name)


def _read_result(world):
    _maybe_raise(world)
    if world.chance(0.1):
        raise ToolError(_with_secret(world, "Not found."))
    return "fact " * (200 if world.scenario.context_window else 2)


async def read(ctx, name: str):
    world, call = ctx.deps, ctx.deps.scenario.calls[_called(ctx, name)]
    with world.working(name):
        await ctx.progress("Reading.")
        await asyncio.sleep(world.scenario.duration_s())
        result = _read_result(world)
        if isinstance(call.delay, Later):
            world.races.result_is_ready(call, ctx.run_id, ctx.call_id)
            await asyncio.sleep(world.random.random() * 0.1)
    return _returned(world, call, result)


@tool(policy="read")
def read_thread(ctx, name: str):
    with ctx.deps.working(_called(ctx, name)):
        Thread.current().sleep(ctx.deps.scenario.duration_s())
    return _with_secret(ctx.deps, _read_result(ctx.deps))


@cache
def read_tool(policy):
    return tool(policy=policy, timeout_s=5)(read)


@cache
def write_tool(spec, policy, shape, is_reviewed, dedupes, has_undo):
    function = {"thread": write_in_thread, "detached": write_detached}.get(spec.style, write_async)
    return tool(
        name=spec.name,
        policy=policy,
        timeout_s=spec.timeout_s,
        idempotent=spec.recovery == "idempotent",
        reconcile=reconcile if spec.recovery == "reconcile" else None,
        review=review if is_reviewed else None,
        dedupe=dedupe if dedupes else None,
        undo=_undo_in_shape(function, shape) if has_undo else None,
    )(_in_shape(function, shape))


def _in_shape(function, shape):
    """The function with a release's parameters. It notes what each call to it is given."""
    default = Parameter.empty if shape == "required" else shape

    def plain(ctx, name: str, unit: str = default):
        return function(ctx, _called(ctx, name, unit))

    def plain_and_bare(ctx, name: str):
        return plain(ctx, name, None)

    async def awaited(ctx, name: str, unit: str = default):
        return await plain(ctx, name, unit)

    async def awaited_and_bare(ctx, name: str):
        return await plain(ctx, name, None)

    if function is write_in_thread:
        return plain_and_bare if shape == "bare" else plain
    return awaited_and_bare if shape == "bare" else awaited


def _undo_in_shape(function, shape):
    """An undo is one more write to the service, made in the same way as the one that it undoes."""
    default = None if shape == "bare" else shape

    def plain(ctx, result, name, unit=default):
        return function(ctx, _called(ctx, name, unit, result))

    async def awaited(ctx, result, name, unit=default):
        return await plain(ctx, result, name, unit)

    return plain if function is write_in_thread else awaited
