"""A fake payment service with no deduplication, so a repeated write shows in its ledger."""

from purra import Happened, NotHappened, ToolContext, tool


class Bank:
    def __init__(self):
        self.ledger = []
        self.faults = []

    @property
    def paid(self):
        return [order for order, _ in self.ledger]

    def tool(self, policy="write", name="pay", **options):
        async def pay(ctx: ToolContext, order: str):
            """Pay for an order."""
            fault = self.faults.pop(0) if self.faults else None
            if fault != "before":
                self.ledger.append((order, ctx.idempotency_key))
            if fault:
                raise ConnectionError("the line dropped")
            return f"paid {order}"

        return tool(policy=policy, name=name, **options)(pay)

    async def look_up(self, ctx, order):
        found = (order, ctx.idempotency_key) in self.ledger
        return Happened(f"paid {order}") if found else NotHappened()

    async def operate(self, run, item):
        """A host that approves all but the order "bad", and reconciles from the ledger."""
        order = item.arguments.get("order")
        if item.kind == "uncertain":
            outcome = Happened(f"paid {order}") if order in self.paid else NotHappened()
            await run.reconcile(item.call_id, outcome)
        elif item.kind == "input":
            await run.answer(item.call_id, "yes")
        elif order == "bad":
            await run.reject(item.call_id, "no")
        else:
            await run.approve(item.call_id)


@tool(policy="read")
async def look(order: str):
    """Look an order up."""
    return "shipped"
