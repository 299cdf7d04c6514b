"""The Runs of a workflow in a stored fixture, with each of its kinds of event."""

import asyncio

from purra import Budgets, Flow, ModelError, ToolError, Workflow, tool
from purra.testing import call
from tests.stored.scenes import PRESENTATION, finish
from tests.support import agent_of, first, forever


def build(repository, ledger, *, writing=False):
    """While `writing`, steps go wrong in the ways that the fixture records."""
    flaky = {"3C"} if writing else set()

    async def release(ctx, result: str, seat: str) -> None:
        ledger.append(f"released {seat}")

    @tool(policy="write", undo=release, dedupe=lambda seat: seat)
    async def reserve(seat: str) -> str:
        ledger.append(seat)
        return "reserved"

    @tool(policy="confirm")
    async def charge(cents: int) -> int:
        ledger.append(cents)
        return cents

    async def look_up(what: str) -> int:
        if writing and what == "slow":
            await forever()
        if what == "nothing":
            raise ToolError("Not found.")
        return len(what)

    def reply(request):
        if (last := request.messages[-1]).text in flaky:
            flaky.remove(last.text)
            return ModelError("provider_error", "Away.")
        return "Done." if last.role == "tool" else call("reserve", seat=last.text)

    clerk = agent_of(reply, reserve, name="clerk", response_presentation=PRESENTATION)

    async def booking(flow: Flow, scene: str) -> int:
        await flow.call(reserve, seat="1A")
        await flow.sleep(0.001)
        if scene == "undone":
            await flow.run(clerk, "2B")
            try:
                await flow.step(look_up, "nothing")
            except ToolError:
                await flow.undo()
                raise
        elif scene == "retried":
            async with asyncio.TaskGroup() as group:
                group.create_task(flow.run(clerk, "3C"))
                group.create_task(flow.call(charge, cents=1))
        elif scene == "race":
            tasks = [asyncio.create_task(it) for it in (flow.call(charge, 1), flow.sleep(0.001))]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            tasks[0].cancel()
        prices = await asyncio.gather(flow.step(look_up, scene), flow.step(look_up, "tax"))
        return await flow.call(charge, cents=sum(prices))

    return Workflow(
        booking,
        tools=[reserve, charge],
        agents=[clerk],
        repository=repository,
        budgets=Budgets(None),
    )


async def write(repository):
    async with build(repository, [], writing=True) as workflow:

        def submit(scene):
            return workflow.submit(scene, run_id=f"workflow {scene}")

        await finish(completed := await submit("completed"))
        await finish(await workflow.undo(completed.id))
        await finish(await submit("undone"))
        await first(failed := await submit("retried"), "run.failed")
        await finish(await workflow.retry(failed.id))
        await first(race := await submit("race"), "step.completed")
        await finish(race)
        await (await submit("approval")).wait()
        await first(await submit("slow"), "step.completed")
