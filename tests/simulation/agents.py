"""The Agent that a process runs, as its release has it."""

import asyncio
import re
from functools import partial

from purra import Agent, Context, Limits, Message, Plan, PlanStep
from purra.models import Fallback
from purra.tools import ask_user
from tests.simulation import tools
from tests.simulation.prices import OVERHEAD_TOKENS
from tests.simulation.provider import Gateway


def build_agent(world, repository, release):
    scenario = world.scenario
    make_model = partial(_model, world, release, context_window=scenario.context_window)
    return Agent(
        make_model(),
        name="lead",
        # So that the checks can tell from a journal which release a Run is under.
        instructions=f"Release {release.number}" if "deploy" in scenario.features else None,
        repository=repository,
        response_presentation=scenario.presentation,
        planner_factory=Planner if any(job.planned for job in scenario.jobs) else None,
        context=Context(providers=[gather] if scenario.gathers else []),
        output_type=list[str] if release.typed else None,
        deps=world,
        lease_s=scenario.lease_s,
        on_change="adopt" if release.adopts else "refuse",
        version=release.version,
        hooks=world.hooks.for_lead(make_model),
        **shared_options(world, release, scenario.helpers if release.delegates else []),
    )


def _model(world, release, **options):
    gateways = [Gateway(world.provider, it, release.tariff, **options) for it in release.models]
    return Fallback(*gateways) if gateways[1:] else gateways[0]


def shared_options(world, release, helpers):
    scenario = world.scenario
    specs = {spec.name: spec for spec in scenario.write_tools}
    read = tools.read_tool(release.read_policy)
    guards = scenario.has("tool review"), scenario.has("dedupe")
    writes = (
        tools.write_tool(specs[name], *form, *guards, release.has_undo(name))
        for name, *form in release.writes
    )
    children = (sub_agent(world, release, it).as_tool(budgets=it.budgets) for it in helpers)
    return {
        "tools": [read, tools.read_thread, ask_user, *writes, *children],
        "retries": scenario.retries,
        "after_failed_write": "skip" if scenario.has("skip") else "continue",
        "limits": _limits(scenario),
    }


def _limits(scenario):
    limits = {"stop_grace_s": scenario.stop_grace_s, "tool_attempts": scenario.tool_attempts}
    if pricing := scenario.pricing:
        limits |= {"reserved_tokens": pricing.reserved_tokens, "overhead_tokens": OVERHEAD_TOKENS}
    return Limits(**limits)


def sub_agent(world, release, helper):
    model = _model(world, release, usage=helper.usage)
    options = shared_options(world, release, helper.helpers)
    return Agent(model, name=helper.name, hooks=world.hooks.for_sub_agent(helper.name), **options)


async def gather(request):
    world = request.deps
    with world.working(world.store.names[request.run_id]):
        await asyncio.sleep(world.scenario.duration_s())
    return "Background."


class Planner:
    """Makes one model call, and then plans two steps that may use any tool."""

    def __init__(self, tasks):
        self._tasks = tasks

    async def plan(self, request):
        inputs = [it.text for it in request.messages if re.fullmatch(r"r\d+", it.text)]
        # A compaction keeps only the last message of a fork's input, which may be a steered one.
        inputs = inputs or [it.text for it in request.messages if re.fullmatch(r"m\d+", it.text)]
        await self._tasks.call([Message("user", it) for it in inputs])
        names = [tool.name for tool in request.tools]
        steps = [PlanStep("work", "Do it.", tools=names), PlanStep("sum", "Sum up.", tools=names)]
        return Plan([] if request.failed else steps)
