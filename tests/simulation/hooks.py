"""The host's hooks, and a record of what each was given and said."""

import asyncio
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from random import Random

from purra import Allow, Ask, Deny, Hooks, Message, Refused, Setup
from tests.simulation.process import Process
from tests.simulation.store import argument_in

# What users and tools add to their text, if there is a hook to take it out.
SECRET = " card-4242"
FORBIDDEN = " forbidden"
# What a sub-agent's `on_input` adds to its task.
CHECKED = "The task has been checked."


class InjectedError(Exception):
    """A bug in the host's code, which the engine must expect."""


@dataclass
class HookCall:
    """`owner` is the Agent whose hook it is, or "tool". `run` is None before a Run is stored."""

    hook: str
    owner: str
    run: str | None
    context: object
    given: object
    process: Process
    began: float
    ended: float = math.inf
    # One of "returned", "refused" and "raised", unless it was cut off.
    outcome: str | None = None
    said: object = None


class Tenant:
    """One tenant's `deps`. In all else it stands for the World, which is the Agent's own."""

    def __init__(self, world, name):
        self._world, self.tenant = world, name

    def __getattr__(self, name):
        return getattr(self._world, name)


class HostHooks:
    def __init__(self, world):
        self._world = world
        self.calls = []

    def for_lead(self, make_model):
        """Each Agent keeps one gateway for each tenant."""
        models = {tenant: make_model(tenant=tenant) for tenant in "ab"}
        return self._chosen(
            setup=partial(self._setup, models),
            on_input=self._on_input,
            review=partial(self._review, "lead"),
            on_result=self._on_result,
            on_output=partial(self._on_output, "lead"),
            on_pending=self._on_pending,
        )

    def for_sub_agent(self, name):
        if not self._world.scenario.has("sub-agent hooks"):
            return None
        return self._chosen(
            setup=partial(self._setup_child, name) if self._world.scenario.quotas else None,
            on_input=partial(self._on_task, name),
            review=partial(self._review, name),
            on_output=partial(self._on_output, name),
        )

    def _chosen(self, **hooks):
        return Hooks(**{name: it for name, it in hooks.items() if self._world.scenario.has(name)})

    def named(self, hook):
        return [it for it in self.calls if it.hook == hook]

    @asynccontextmanager
    async def _called(self, hook, owner, context, given):
        """Record a call, which may be slow, and may raise with the secret in its message."""
        world = self._world
        process, run = world.loop.process, world.store.names.get(context.run_id)
        self.calls.append(call := HookCall(hook, owner, run, context, given, process, world.now))
        try:
            if world.scenario.has("slow hooks") and world.chance(0.3):
                hangs = hook == "on_pending" and world.chance(0.05)
                await asyncio.sleep(40 if hangs else world.scenario.duration_s())
            if world.scenario.has("failing hooks") and world.chance(0.12):
                raise InjectedError(SECRET)
            yield call
            call.outcome = "returned"
        except (InjectedError, Refused) as error:
            call.outcome = "refused" if isinstance(error, Refused) else "raised"
            raise
        finally:
            call.ended = world.now
            world.count("hook", f"{hook} {call.outcome or 'cut off'}")
            world.log(f"{hook} of {owner} for {run}: {call.outcome} {call.said or ''}", process)

    async def _setup(self, models, ctx):
        tenant, plan = ctx.scope["tenant"], self._world.scenario.quotas
        deps, quotas = Tenant(self._world, tenant), plan.for_tenant(tenant) if plan else ()
        async with self._called("setup", "lead", ctx, None):
            return Setup(models[tenant], f"Tenant {tenant}.", deps, quotas)

    async def _setup_child(self, owner, ctx):
        async with self._called("setup", owner, ctx, None):
            return Setup(quotas=self._world.scenario.quotas.for_sub_agent())

    async def _on_input(self, ctx, messages):
        async with self._called("on_input", "lead", ctx, messages):
            if any(FORBIDDEN in it.text for it in messages):
                raise Refused("Not here.")
            if any(SECRET in it.text for it in messages):
                return [Message("user", it.text.replace(SECRET, "")) for it in messages]
            return None

    async def _on_task(self, owner, ctx, messages):
        async with self._called("on_input", owner, ctx, messages):
            return [*messages, Message("user", CHECKED)]

    async def _review(self, owner, ctx, tool, arguments):
        return await self.review(owner, ctx, argument_in(arguments))

    async def review(self, owner, ctx, argument):
        async with self._called("review", owner, ctx, argument) as call:
            call.said = self.verdict(owner, argument)
            return call.said

    def verdict(self, owner, argument):
        """It depends on nothing else, so a check can tell what a review would have said."""
        random = Random(f"{self._world.seed} {owner} {argument}")
        expiring = Ask(f"Ask {owner}.", random.choice([0.3, 1.0, self._world.scenario.lease_s]))
        return random.choices([None, Allow(), Ask(), expiring, Deny("No.")], [4, 3, 1, 3, 1])[0]

    async def _on_result(self, ctx, tool, content):
        async with self._called("on_result", "lead", ctx, content):
            return content.replace(SECRET, "") if SECRET in content else None

    async def _on_output(self, owner, ctx, output):
        world = self._world
        async with self._called("on_output", owner, ctx, output) as call:
            if world.chance(0.25):
                raise Refused("Put it another way.")
            is_changed = isinstance(output, str) and world.chance(0.6)
            call.said = output.upper() if is_changed else output
            return call.said if is_changed else None

    async def _on_pending(self, ctx, item):
        async with self._called("on_pending", "lead", ctx, item):
            pass
