"""Runs with the kinds of event that the fixture of format 1 lacks."""

from datetime import UTC, datetime, timedelta

from purra import (
    Ask,
    Budgets,
    Deny,
    Happened,
    Hooks,
    Later,
    ModelError,
    Price,
    Quota,
    Refused,
    Retries,
    Run,
    Setup,
    Sleep,
    tool,
)
from purra.models import Fallback
from purra.testing import ScriptedModel, call
from tests.stored import scenes, workflows
from tests.support import agent_of, first, working


def failing(count, model, retry_after=None):
    """A gateway that fails this many times, and then answers."""
    error = ModelError("rate_limited", "Busy.", retryable=True, retry_after=retry_after)
    return ScriptedModel([*[error] * count, "Done.", "Done."], model=model)


CALLS = {
    "reviews": [call("pay", cents=700), call("pay", cents=0), call("pay", cents=5)],
    "pay": call("pay", cents=700),
    "expires": call("pay", cents=1),
    "later": [call("export"), call("order"), call("rest", seconds=0.01)],
    "times out": [call("export", timeout_s=0.01), call("order", timeout_s=0.01)],
    "sleeps": call("rest", seconds=3600),
    "delegates": call("clerk", task="pay"),
}


def build_guarded(repository, ledger, setup=None):
    """An agent with every hook, whose tools wait on the world, and a sub-agent like it."""

    def repay(ctx, result, cents):
        return Later()

    @tool(policy="write", dedupe=lambda cents: str(cents), undo=repay)
    async def pay(cents: int):
        ledger.append(cents)

    async def later(timeout_s: float | None = None):
        return Later(timeout_s)

    @tool(policy="read")
    async def rest(seconds: float):
        return Sleep(seconds, "rested")

    def review(ctx, tool, arguments):
        if (cents := arguments.get("cents")) is None:
            return None
        return Ask("Sure?", expires_s=0.01 if cents == 1 else 3600) if cents else Deny("Nothing.")

    def on_output(ctx, output):
        if output == "Rude.":
            raise Refused("Be polite.")
        return f"{output}!"

    def reply(request):
        last = request.messages[-1].text
        return CALLS.get(last, "Rude." if last == "rude" else "Done.")

    hooks = Hooks(
        setup=setup or (lambda ctx: Setup(ScriptedModel(reply, model="own"), "Help.")),
        on_input=lambda ctx, messages: messages[-1].text.lower(),
        review=review,
        on_result=lambda ctx, tool, content: "Filtered.",
        on_output=on_output,
        on_pending=lambda ctx, item: None,
    )
    waiting = tool(policy="read", name="export")(later), tool(policy="write", name="order")(later)
    options = {"hooks": hooks, "after_failed_write": "skip", "response_presentation": "direct"}
    clerk = agent_of(reply, pay, name="clerk", **options).as_tool()
    tools = pay, rest, *waiting, clerk
    return agent_of(reply, *tools, name="guarded", repository=repository, **options)


BUILDERS = {"agent": scenes.build, "planner": scenes.build_planner, "guarded": build_guarded}
BUILDERS["booking"] = workflows.build


async def finish(run):
    while (snapshot := await run.wait()).status == "waiting":
        item = snapshot.pending[0]
        if item.kind == "approval":
            await run.approve(
                item.call_id, arguments={"cents": 300} if item.tool == "pay" else None
            )
        elif item.kind == "input":
            await run.answer(item.call_id, "yes")
        elif item.kind == "external":
            await run.resolve(item.call_id, "here")
        else:
            await run.reconcile(item.call_id, Happened("paid"))
    return snapshot


async def write(repository):
    await _outages(repository)
    await _deploys(repository)
    await _retries(repository)
    await _hooks(repository)
    await _waits(repository)
    await _conversations(repository)
    await _undos(repository)
    await _money(repository)
    await workflows.write(repository)


async def _outages(repository):
    agent = scenes.build(repository, [])
    retries = Retries(max_retries=1, backoff_s=0, patience_s=60)
    model = Fallback(failing(3, "first"), failing(2, "second"))
    async with agent.replace(model=model, retries=retries) as patient:
        await scenes.finish(await patient.submit("hi", run_id="sleeps"))
    async with agent.replace(model=failing(1, "limited", retry_after=0.2)) as limited:
        await first(run := await limited.submit("hi", run_id="told to wait"), "model.paused")
        await scenes.finish(await limited.submit("hi", run_id="queues"))
        await scenes.finish(run)


async def _deploys(repository):
    async with scenes.build(repository, []) as old:
        await (await old.submit("approval", run_id="adopted")).wait()
    run = await Run.open(repository, "adopted")
    await run.approve((await run.snapshot()).pending[0].call_id)
    async with old.replace(tools=[]) as new, working(new):
        await first(run, "run.blocked")
    async with new.replace(on_change="adopt", version=1) as adopter:
        await scenes.finish(await adopter.resume(run.id))


async def _retries(repository):
    async with scenes.build(repository, []) as agent, scenes.build_planner(repository, []) as lead:
        for owner, scene in (agent, "approval"), (lead, "planned"):
            run = await owner.submit(scene, run_id=f"retried {scene}", session=scene)
            for budgets in None, Budgets(5000):
                await run.wait()
                await run.cancel()
                run = await owner.retry(run.id, budgets=budgets)
            await scenes.finish(run)


async def _hooks(repository):
    def setup(ctx):
        raise ConnectionError

    async with build_guarded(repository, []) as agent:
        for scene in "reviews", "delegates", "rude":
            await finish(await agent.submit(scene.upper(), run_id=scene, labels={"tenant": "a"}))
    async with build_guarded(repository, [], setup) as agent:
        await first(await agent.submit("hi", run_id="blocked setup"), "setup.failed")
    async with build_guarded(repository, []) as agent:
        await finish(await agent.resume("blocked setup"))


async def _waits(repository):
    async with build_guarded(repository, []) as agent:
        await finish(await agent.submit("later", run_id="later"))
        await (await agent.submit("expires", run_id="expires")).result()
        await first(run := await agent.submit("times out", run_id="times out"), "tool.uncertain")
        await finish(run)
        await first(run := await agent.submit("sleeps", run_id="woken"), "run.sleeping")
        await run.steer("hi", key="key")
        await finish(run)


async def _conversations(repository):
    async with build_guarded(repository, []) as agent:
        await (holder := await agent.submit("pay", run_id="holder", session="chat")).wait()
        await agent.submit("more", run_id="more", session="chat", if_busy="steer")
        queued = await agent.submit("hi", run_id="queued turn", session="chat", if_busy="queue")
        start_at = datetime.now(UTC) + timedelta(seconds=0.2)
        scheduled = await agent.submit("hi", session="chat", start_at=start_at, priority=1)
        for run in holder, queued, scheduled:
            await finish(run)
        await finish(await agent.fork(holder.id, input="pay"))
        await finish(await agent.fork(queued.id, session="branch"))
    async with scenes.build_planner(repository, []) as lead:
        await (run := await lead.submit("planned", run_id="steered plan")).wait()
        await run.steer("hi")
        await finish(run)


async def _undos(repository):
    async with build_guarded(repository, []) as agent:
        for scene in "delegates", "reviews":
            run = await agent.submit(scene, run_id=f"undone {scene}", session=f"undone {scene}")
            await finish(run)
            [item] = (await (undo := await agent.undo(run.id)).wait()).pending
            await undo.resolve(item.call_id, error="No.")
            await undo.wait()
            await finish(await agent.retry(undo.id))


async def _money(repository):
    price = Price("3", "15", cached_input="0.3", tiers={1000: Price("6", "22.50")})
    cut_off = ["Hel", ModelError("truncated_stream", "Cut off.", retryable=True)]
    model = ScriptedModel(
        lambda request: "Done." if request.messages[-1].text == "hi" else cut_off, price=price
    )

    def setup(ctx):
        """There is room for one call, so a Run that is cut off is refused when it tries again."""
        quota = Quota(ctx.run_id, per="month", cost=5, requests=1, wait=ctx.run_id == "quota sleep")
        return Setup(model, quotas=[quota])

    options = {"retries": Retries(backoff_s=0), "budgets": Budgets(None, max_cost="1.50")}
    async with build_guarded(repository, [], setup).replace(**options) as agent:
        await finish(await agent.submit("hi", run_id="priced", session="priced"))
        await finish(await agent.submit("hi", run_id="too dear", budgets=Budgets(None, max_cost=0)))
        await finish(await agent.submit("go", run_id="quota stop"))
        await first(run := await agent.submit("go", run_id="quota sleep"), "run.sleeping")
        await run.cancel()
