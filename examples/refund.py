"""A refund that waits for a person, and goes on in a new process.

export OPENAI_API_KEY=...    # or name another model in PURRA_MODEL
python examples/refund.py ask "Please refund order A1001."
python examples/refund.py approve RUN_ID CALL_ID    # or reject; `ask` prints the ids
"""

import asyncio
import os
import sys

from purra import Agent, Budgets, SqliteRepository, ToolContext, tool
from purra.models import from_name


@tool(policy="read")
async def lookup_order(order_id: str) -> str:
    """Look up the status of an order."""
    return f"Order {order_id}, a kettle, has shipped."


@tool(policy="confirm")
async def refund_order(ctx: ToolContext, order_id: str) -> str:
    """Refund an order: give the customer their money back."""
    print(f"Paying {order_id!r}, key {ctx.idempotency_key}")  # call your payment service here
    return f"Order {order_id} is refunded."


agent = Agent(
    from_name(os.environ.get("PURRA_MODEL") or "openai-responses:gpt-6-luna"),
    instructions="You are a support agent. Use the tools to look up orders or refund orders.",
    tools=[lookup_order, refund_order],
    repository=SqliteRepository("runs.db"),
    budgets=Budgets(max_run_generation_tokens=4096),
    on_change="adopt",  # a Run that is waiting goes on after you change the model or the tools
)


async def main(command: str, *words: str) -> None:
    async with agent.repository, agent:
        if command == "ask":
            run = await agent.submit(" ".join(words))
        else:
            run = await agent.resume(words[0])
            await {"approve": run.approve, "reject": run.reject}[command](words[1])
        snapshot = await run.wait()
        for item in snapshot.pending:
            print(f"Waiting ({item.kind}): {item.tool} {item.arguments} {run.id} {item.call_id}")
        if snapshot.ended:
            print((await run.result()).output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
