"""A workflow to serve. Its input says which steps it takes, and `ledger` has its writes."""

import asyncio
from dataclasses import dataclass

from purra import Later, Sleep, Workflow, tool
from purra.tools import ask_user


@dataclass
class Order:
    id: str
    steps: str = ""
    seconds: float = 3600


@dataclass
class Receipt:
    order: str
    results: list[str]


def orders(repository, ledger, **options):
    async def refund(ctx, result, order):
        write(f"refunded {order}")

    def write(line):
        with ledger.open("a") as file:
            print(line, file=file)
        return line

    @tool(policy="confirm", undo=refund)
    async def pay(order: str) -> str:
        return write(f"paid {order}")

    @tool(policy="read")
    async def export() -> str | Later:
        return Later()

    @tool(policy="read")
    async def nap(seconds: float) -> str | Sleep:
        return Sleep(seconds, "rested")

    async def take(flow, order, step):
        match step:
            case "pay":
                return await flow.call(pay, order=order.id)
            case "ask":
                return await flow.call(ask_user, question="Which?")
            case "export":
                return await flow.call(export)
            case "nap":
                return await flow.call(nap, seconds=order.seconds)
            case "sleep":
                return await flow.sleep(order.seconds) or "slept"
            case "race":
                tasks = [asyncio.create_task(take(flow, order, it)) for it in ("pay", "sleep")]
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                return done.pop().result()
        raise ValueError(f"secret {step}")

    async def fulfil(flow, order: Order) -> Receipt:
        return Receipt(order.id, [await take(flow, order, it) for it in order.steps.split()])

    return Workflow(fulfil, tools=[pay, export, nap, ask_user], repository=repository, **options)
