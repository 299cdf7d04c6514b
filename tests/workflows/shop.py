"""A shop whose tools record their effects, and helpers to run a workflow over it."""

from dataclasses import dataclass

from purra import Happened, NotHappened, ToolContext, ToolError, Workflow, tool
from tests.support import UNLIMITED


@dataclass
class Seat:
    number: str
    cents: int


class Shop:
    """A tool or an undo whose name is in `broken` fails, with no effect."""

    def __init__(self):
        self.effects, self.keys, self.broken = [], [], set()
        self._made = set()

        async def release(ctx, result: Seat, flight: str):
            self.do(ctx, "release", result.number)

        @tool(policy="write", undo=release)
        async def reserve(ctx: ToolContext, flight: str) -> Seat:
            self.do(ctx, "reserve", flight)
            return Seat(f"{flight}-1", 900)

        @tool(policy="confirm")
        async def charge(ctx: ToolContext, cents: int) -> int:
            self.do(ctx, "charge", cents)
            return cents

        @tool(policy="write")
        async def email(ctx: ToolContext, text: str) -> None:
            self.do(ctx, "email", text)

        @tool(policy="read")
        async def price(flight: str) -> int:
            if "price" in self.broken:
                raise ToolError("price is broken")
            return 900

        self.reserve, self.charge, self.email, self.price = reserve, charge, email, price
        self.tools = [reserve, charge, email, price]

    def do(self, ctx, name, what):
        self.keys.append(ctx.idempotency_key)
        if name in self.broken:
            raise ToolError(f"{name} is broken")
        self.effects.append(f"{name} {what}")
        self._made.add(ctx.call_id)

    async def decide(self, run, item):
        """Approve a call, or say truly what became of a write."""
        if item.kind == "approval":
            await run.approve(item.call_id)
        elif item.call_id not in self._made:
            await run.reconcile(item.call_id, NotHappened())
        else:
            seat = Seat(f"{item.arguments['flight']}-1", 900) if item.tool == "reserve" else None
            await run.reconcile(item.call_id, Happened(seat or item.arguments.get("cents")))

    def workflow(self, function, *tools, **options):
        defaults = {"name": "shop", "budgets": UNLIMITED}
        return Workflow(function, tools=[*self.tools, *tools], **defaults | options)


async def ended(workflow, input=None, **options):
    """The last snapshot of a new Run, each of whose approvals is given."""
    return await approving(await workflow.submit(input, **options))


async def approving(run):
    while (snapshot := await run.wait()).status == "waiting":
        await run.approve(snapshot.pending[0].call_id)
    return snapshot


async def retried(shop, workflow, run_id, **options):
    shop.broken.clear()
    return await approving(await workflow.retry(run_id, **options))


async def output_of(function, input=None, **options):
    async with Workflow(function, **options) as workflow:
        return (await (await workflow.submit(input)).result()).output


async def error_of(function, input=None, **options):
    async with Workflow(function, **options) as workflow:
        return (await ended(workflow, input)).error


async def same(value):
    return value
