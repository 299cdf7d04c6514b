"""Calls of `invoke`, which store no Run, but share the quotas of those that are stored."""

import asyncio
import time
from dataclasses import dataclass, field, replace

from purra import (
    Agent,
    Charge,
    Finish,
    Hooks,
    Limits,
    ModelCapabilities,
    ModelError,
    RunFailed,
    Setup,
    TextDelta,
)
from tests.simulation.prices import OVERHEAD_TOKENS
from tests.simulation.process import Process

_MODEL, _TOKENS = "simulated", 5


@dataclass
class InvokedCall:
    """`reservation` is the latest that the store had made for its Run when it was sent."""

    reservation: object
    unix_time: float
    billed: Charge
    has_finished: bool = False


@dataclass
class Invocation:
    """It is also its own gateway. `code` is "completed" or that of its failure, once it ends."""

    world: object
    process: Process
    quotas: list
    run_id: str | None = None
    code: str | None = None
    calls: list = field(default_factory=list)

    @property
    def capabilities(self):
        return ModelCapabilities(_MODEL, price=self.world.scenario.pricing.price(_MODEL, 0))

    @property
    def reservations(self):
        return [it for it in self.world.store.reserved.values() if it.run_id == self.run_id]

    async def setup(self, ctx):
        self.run_id = ctx.run_id
        return Setup(quotas=self.quotas)

    async def stream(self, request):
        world, pricing = self.world, self.world.scenario.pricing
        usage = replace(pricing.count_input(request, world.random), generation_tokens=_TOKENS)
        billed = Charge(pricing.cost(_MODEL, 0, usage), usage.input_tokens + _TOKENS, 1)
        call = InvokedCall(next(reversed(self.reservations), None), time.time(), billed)
        self.calls.append(call)
        world.log(f"model is called by invoke, for {billed}")
        world.faults.moment("model.started", self.process, None)
        yield TextDelta("Hello.")
        await asyncio.sleep(world.scenario.duration_s())
        if world.faults.provider_errs():
            raise ModelError("truncated_stream", "Injected.", retryable=True)
        call.has_finished = True
        limit = request.max_generation_tokens
        yield Finish("stop", usage=usage, applied_max_generation_tokens=limit)


async def invoke(host):
    world, scenario = host.world, host.world.scenario
    quotas = scenario.quotas.for_tenant(world.random.choice("ab"))
    world.invocations.append(invocation := Invocation(world, host.process, quotas))
    agent = Agent(
        invocation,
        repository=host.link,
        hooks=Hooks(setup=invocation.setup),
        lease_s=scenario.lease_s,
        limits=Limits(reserved_tokens=400, overhead_tokens=OVERHEAD_TOKENS),
    )
    try:
        async with agent:
            await agent.invoke("Hi")
        invocation.code = "completed"
    except RunFailed as error:
        invocation.code = error.code
    world.log(f"invoke ends: {invocation.code}")
