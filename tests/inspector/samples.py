"""A store with one Run of each kind, for pictures and for tests that visit every page.

Its models and tools take their time by putting the clock ahead, so it fills in a moment.
"""

import asyncio
import json
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

from purra import (
    Agent,
    Ask,
    Budgets,
    Finish,
    Flow,
    ModelError,
    ModelWorkPlanner,
    Price,
    Retries,
    Sleep,
    SqliteRepository,
    ToolContext,
    ToolError,
    Usage,
    Workflow,
    tool,
)
from purra.process import clock
from purra.testing import ScriptedModel, call

BUDGETS = Budgets(None)
ACME, GLOBEX = {"tenant": "acme"}, {"tenant": "globex"}


def spend(seconds):
    clock.ahead_s += seconds


def reply(seconds, tokens_in, tokens_out, *parts):
    async def think():
        spend(seconds)

    reason = "stop" if all(isinstance(it, str) for it in parts) else "tool_calls"
    usage = Usage(input_tokens=tokens_in, generation_tokens=tokens_out)
    return [think, *parts, Finish(reason, usage=usage)]


def agent(name, replies, *tools, **options):
    return Agent(
        ScriptedModel(replies, model="gpt-5", price=Price("1.25", "10")),
        name=name,
        instructions="You are the shop's support agent. Check the order before you promise.",
        tools=tools,
        budgets=BUDGETS,
        response_presentation="direct",
        **options,
    )


@tool(policy="read")
async def look_up_order(order_id: str) -> dict[str, str]:
    """Look up an order."""
    spend(0.31)
    if order_id == "A9999":
        raise ToolError("There is no order A9999.")
    return {"order_id": order_id, "item": "Kettle", "paid": "49.00", "status": "delivered"}


@tool(policy="read")
async def search_policies(query: str) -> str:
    """Search the shop's policies."""
    spend(0.62)
    return "Goods that arrive damaged are refunded in full within 30 days."


async def charge_again(ctx: ToolContext, result: str, order_id: str, amount: str) -> None:
    spend(0.7)


@tool(policy="confirm", undo=charge_again, review=lambda ctx, **_: Ask("Above the limit of 25."))
async def refund_order(order_id: str, amount: str) -> str:
    """Give the customer their money back."""
    spend(0.9)
    return f"Refunded {amount} to the card ending 4242."


@tool(policy="write")
async def send_email(to: str, subject: str) -> str:
    """Write to the customer."""
    spend(0.4)
    if to.startswith("linus"):
        raise ConnectionError("the mail server hung up")
    return "sent"


@tool(policy="read")
async def wait_for_carrier() -> Sleep:
    """Look again tomorrow."""
    return Sleep(86400)


async def _refund(on):
    """A session of two turns. The second has a sub-agent, a retry and an edited approval."""
    policies = agent(
        "policy_expert",
        [
            reply(0.8, 412, 21, call("search_policies", query="damaged on arrival")),
            reply(1.1, 530, 38, "A full refund is due, since it arrived damaged 3 days ago."),
        ],
        search_policies,
    )
    replies = [
        reply(0.7, 903, 18, call("look_up_order", order_id="A1001")),
        reply(0.9, 1010, 24, "Your kettle was delivered on Monday at 14:05."),
        reply(0.9, 1142, 22, call("look_up_order", order_id="A1001")),
        reply(1.2, 1260, 41, call("policy_expert", task="Is a cracked kettle refundable?")),
        ModelError("rate_limited", "Too many requests.", retryable=True, retry_after=0.01),
        reply(1.0, 1388, 35, call("refund_order", order_id="A1001", amount="54.00")),
        reply(0.8, 1475, 30, call("send_email", to="grace@example.com", subject="Your refund")),
        reply(
            1.6,
            1561,
            58,
            "I'm sorry that it arrived cracked. I have refunded $49.00 to your card ending 4242, "
            "and sent you the receipt. There is no need to send the kettle back.",
        ),
    ]
    tools = look_up_order, refund_order, send_email, policies.as_tool()
    support = await on(agent("support", replies, *tools, retries=Retries(backoff_s=0.01)))
    options = {"session": "chat-grace", "labels": ACME}
    await (await support.submit("Where is order A1001?", run_id="asked", **options)).wait()
    text = "It came with a cracked lid. Can I have my money back?"
    run = await support.submit(text, run_id="refund", **options)
    [item] = (await run.wait()).pending
    await run.steer("Please send me a receipt too.", by="grace")
    spend(252)
    await run.approve(item.call_id, arguments={"order_id": "A1001", "amount": "49.00"}, by="ada")
    await run.wait()


async def _undone(on):
    replies = [reply(1, 940, 31, call("refund_order", order_id="A1377", amount="80.00")), "Done."]
    support = await on(agent("support", replies, refund_order))
    run = await support.submit("Refund order A1377, please", run_id="undone", labels=GLOBEX)
    await run.approve((await run.wait()).pending[0].call_id, by="ada")
    await run.wait()
    undo = await support.undo(run.id, by="ada")
    while pending := (await undo.wait()).pending:
        await undo.approve(pending[0].call_id, by="ada")


async def _failed_and_retried(on):
    replies = [
        reply(0.7, 880, 19, call("look_up_order", order_id="A9999")),
        ModelError("invalid_request", "The provider refused the request: its key has no access."),
        reply(0.9, 968, 27, "I can't find order A9999. Could you check the number?"),
        reply(0.9, 890, 20, "Which order do you mean?"),
    ]
    support = await on(agent("support", replies, look_up_order))
    run = await support.submit("Has order A9999 shipped?", run_id="failed", labels=GLOBEX)
    await run.wait()
    await (retry := await support.retry(run.id)).wait()
    await (await support.fork(retry.id, input="Has my order shipped?")).wait()


async def _planned(on):
    steps = [
        {"id": "1", "goal": "Look up order A1204", "tools": ["look_up_order"]},
        {"id": "2", "goal": "Explain what the warranty covers", "depends_on": ["1"]},
    ]
    replies = [
        reply(2.1, 640, 96, json.dumps({"notes": [], "steps": steps})),
        reply(0.7, 905, 18, call("look_up_order", order_id="A1204")),
        reply(0.6, 1003, 12, "It is a kettle."),
        reply(1.3, 1090, 44, "The warranty covers the element and the switch for two years."),
    ]
    desk = await on(agent("warranty", replies, look_up_order, planner_factory=ModelWorkPlanner))
    text = "What does the warranty on order A1204 cover?"
    await (await desk.submit(text, run_id="planned", planning_mode="planned", labels=ACME)).wait()


async def _workflow(on):
    def pick_courier() -> str:
        return "DHL"

    async def replacement(flow: Flow, order: dict[str, str]) -> dict[str, str]:
        found = await flow.call(look_up_order, order["id"])
        courier = await flow.step(pick_courier)
        note = await flow.run(writer, f"Apologise for the {found['item']}.")
        await flow.call(send_email, "ken@example.com", note)
        return {"courier": courier, "item": found["item"]}

    writer = agent("writer", [reply(1.4, 210, 25, "A new kettle is on its way.")])
    flow = await on(Workflow(replacement, tools=[look_up_order, send_email], agents=[writer]))
    await (await flow.submit({"id": "A1410"}, run_id="workflow", budgets=BUDGETS)).wait()


async def _crashed(on, path):
    """Its first owner loses the store in the middle of a tool call."""
    began = asyncio.Event()

    @tool(policy="read")
    async def track_parcel(number: str) -> str:
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        spend(0.5)
        return "In Leipzig."

    replies = [reply(0.8, 720, 20, call("track_parcel", number="JD0146")), "It is in Leipzig."]
    tracking = agent("tracking", replies, track_parcel, lease_s=0.3)
    async with tracking.replace(repository=(store := SqliteRepository(path))) as first:
        await first.submit("Where is parcel JD0146?", run_id="crashed", labels=GLOBEX)
        await began.wait()
        await store.aclose()
    await (await (await on(tracking)).resume("crashed")).wait()


async def _waiting(on):
    """The README's picture shows this one."""
    replies = [
        reply(0.8, 903, 18, "Hello! Which order is it about?"),
        reply(0.9, 915, 28, call("look_up_order", order_id="A1562")),
        reply(0.7, 1032, 19, call("search_policies", query="damaged on arrival")),
        reply(1.1, 1120, 35, call("refund_order", order_id="A1562", amount="49.00")),
    ]
    support = await on(agent("support", replies, look_up_order, search_policies, refund_order))
    options = {"session": "chat-ken", "labels": ACME}
    await (await support.submit("I have a problem with an order.", **options)).wait()
    text = "The kettle in order A1562 arrived with a cracked lid. Can I have my money back?"
    await (await support.submit(text, run_id="ticket-4711", **options)).wait()


async def _unended(on):
    async def submit(run_id, text, tool, **arguments):
        support = await on(
            agent("support", [reply(0.9, 915, 28, call(tool.name, **arguments))], tool)
        )
        return await support.submit(text, run_id=run_id, labels=ACME, session=f"chat-{run_id}")

    text = "Send the invoice to linus@example.com"
    await (
        await submit("uncertain", text, send_email, to="linus@example.com", subject="Invoice")
    ).wait()
    run = await submit("asleep", "Tell me when my parcel clears customs.", wait_for_carrier)
    while not (await run.snapshot()).wake_at:
        await asyncio.sleep(0.002)
    later = datetime.now(UTC) + timedelta(hours=14)
    digest = await on(agent("digest", []))
    await digest.submit("Summarise today's complaints.", run_id="scheduled", start_at=later)


async def fill(path):
    """Most of its Runs have ids that say what they are."""
    ahead_s = clock.ahead_s
    async with AsyncExitStack() as stack:
        stack.callback(setattr, clock, "ahead_s", ahead_s)
        repository = await stack.enter_async_context(SqliteRepository(path))

        async def on(runner):
            return await stack.enter_async_context(runner.replace(repository=repository))

        spend(-600)
        await _crashed(on, path)
        for scene in _workflow, _planned, _undone, _failed_and_retried, _refund, _waiting, _unended:
            await scene(on)
