"""Ended Runs with every hook, and with answers that took some work."""

from dataclasses import dataclass

from purra import Budgets, Hooks, Refused, Setup
from purra.testing import ScriptedModel, call
from tests.stored.format2 import cast
from tests.support import agent_of


@dataclass
class Verdict:
    refund: bool


async def write(repository):
    await _every_hook(repository)
    remarks = ["Well, "] * 40 + ['{"refund": false}']
    async with agent_of([remarks], output_type=Verdict, repository=repository) as agent:
        await (await agent.submit("Judge.", run_id="extracted", budgets=Budgets(1000))).result()
    model = ScriptedModel(lambda request: "Done." if len(model.requests) > 1 else "")
    async with agent_of(model, repository=repository) as agent:
        await (await agent.submit("Speak.", run_id="blank")).result()


async def _every_hook(repository):
    faults = [ConnectionError("The tenants are away.")]
    child = agent_of(
        cast.reply,
        *cast.tools([])[:2],
        name="clerk",
        hooks=Hooks(on_input=lambda ctx, messages: "refund"),
    )
    model = ScriptedModel([call("clerk", task="Pay up."), "I promise.", "Done."], model="tenant's")

    def setup(ctx):
        if faults:
            raise faults.pop()
        return Setup(model=model, instructions="You work for Acme.")

    def on_output(ctx, output):
        if "promise" in output:
            raise Refused("Promise nothing.")
        return output.upper()

    hooks = Hooks(
        setup=setup,
        on_input=lambda ctx, messages: "[filtered]",
        on_result=lambda ctx, tool, content: "[filtered]",
        on_output=on_output,
        on_pending=lambda ctx, item: None,
    )
    options = {"hooks": hooks, "response_presentation": "direct", "repository": repository}
    async with agent_of([], child.as_tool(), name="hooked", **options) as agent:
        await cast.finish(await agent.submit("Go.", run_id="hooked"))
