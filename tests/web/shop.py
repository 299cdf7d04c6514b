"""An agent whose first move is set by the first word of the user's message."""

from purra import Later, ToolContext, tool
from purra.testing import call
from purra.tools import ask_user
from tests.support import agent_of


def shop(**options):
    """`agent.paid` is each refund that was made, with its Run's scope."""
    paid = []

    @tool(policy="confirm")
    async def refund(ctx: ToolContext, order_id: str, cents: int) -> str:
        paid.append((order_id, cents, ctx.scope))
        return "RESULT-of-the-refund"

    @tool(policy="write")
    async def ship(order_id: str):
        return Later()

    moves = {
        "Refund": call("refund", order_id="A17", cents=700),
        "Ship": call("ship", order_id="A17"),
        "Ask": call("ask_user", question="Which order?"),
    }

    def script(request):
        last = request.messages[-1]
        is_asked = last.role == "user" and request.purpose == "work"
        return moves.get(last.text.split()[0], "It is done.") if is_asked else "It is done."

    options = {"instructions": "INSTRUCTIONS of the shop"} | options
    agent = agent_of(script, refund, ship, ask_user, **options)
    agent.paid = paid
    return agent
