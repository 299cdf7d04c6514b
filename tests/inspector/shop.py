"""An agent for the pages to act on. The user's message tells its model what to do."""

import asyncio
import json
from decimal import Decimal

from purra import Agent, Ask, Budgets, Later, ModelError, tool
from purra.testing import ScriptedModel, call
from purra.tools import ask_user


def asks(*calls):
    """The message that has the model make these calls, each a tool's name and its arguments."""
    return json.dumps(calls)


def refund_of(order="A1", amount="12.50", **more):
    return asks(("refund", {"order": order, "amount": amount, **more}))


class Shop:
    """`done` has each write that was made. `gate` holds back the end of the answer to "slowly"."""

    def __init__(self, **options):
        self.done, self.gate, self.is_down = [], asyncio.Event(), False
        self.model = ScriptedModel(self._reply)
        self.agent = Agent(
            self.model, name="shop", tools=self._tools(), budgets=Budgets(None), **options
        )

    def _reply(self, request):
        said = [it.text for it in request.messages if it.role == "user" and it.text[:4] != "<run"]
        if self.is_down:
            return ModelError("quota_exceeded", "No credit.")
        if request.purpose == "presentation":
            draft = next(it.text for it in reversed(request.messages) if it.role == "assistant")
            return ["Well, ", self.gate.wait, draft] if "slowly" in draft else draft
        if (last := request.messages[-1]).role == "tool":
            return f"The tool said: {last.text}"
        if said[-1].startswith("[["):
            return [call(name, **arguments) for name, arguments in json.loads(said[-1])]
        return f"You said: {' + '.join(it for it in said if it[:2] != '[[')}"

    def _tools(self):
        @tool(policy="confirm")
        async def refund(order: str, amount: Decimal, account: int = 0, memo: str = "") -> str:
            self.done.append(("refund", order, amount, account, memo))
            return f"refunded {order}"

        @tool(policy="read", review=lambda ctx, seconds: Ask("Be quick.", expires_s=seconds))
        async def hurry(seconds: float) -> str:
            return "Hurried."

        @tool(policy="read")
        async def export(name: str) -> Later:
            return Later()

        @tool(policy="write")
        async def wire(to: str) -> str:
            self.done.append(("wire", to))
            raise ConnectionError("the bank hung up")

        async def unbook(ctx, result, city):
            self.done.append(("unbook", city))

        @tool(policy="write", undo=unbook)
        async def book(city: str) -> str:
            self.done.append(("book", city))
            return f"booked {city}"

        @tool(policy="write")
        async def mail(text: str) -> str:
            self.done.append(("mail", text))
            return text

        return [refund, hurry, export, wire, book, mail, ask_user]
