"""A fake hotel with no deduplication, and Agents that do there what their message spells out.

Each word of a message is one turn of the model:

    a              book room a
    mail:a         call another tool about room a
    a+b            make both calls in one turn
    clerk:a,b      hand the task "a b" to a sub-agent. The clerk has the porter as its own
    fail           fail the Run, for as long as the model `is_down`
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from purra import Happened, ModelError, NotHappened, ToolError, tool
from purra.testing import ScriptedModel, call
from tests.support import agent_of, journal, last_work_request


@dataclass(frozen=True)
class Booking:
    room: str
    number: int


class Hotel:
    def __init__(self):
        self.bookings, self.cancellations, self.contexts = [], [], []
        # What the next calls do, by ("book" or "cancel", room): "refuse", lose the line "before" or
        # "after" the effect, wait for an Event and then have it, or have it and return a value.
        self.faults = defaultdict(list)
        # Each effect that has happened, by ("book" or "cancel", call id).
        self._effects = {}
        self.is_down = True
        self.is_held = asyncio.Event()

    @property
    def booked(self):
        return [it.room for it in self.bookings]

    @property
    def canceled(self):
        return [it.room for it in self.cancellations]

    def clear(self):
        self.bookings.clear()
        self.cancellations.clear()
        self.contexts.clear()

    def hold(self, action, room):
        """Have that call wait, until the returned Event is set."""
        self.faults[action, room].append(go_on := asyncio.Event())
        return go_on

    async def book(self, ctx, room: str) -> Booking:
        fault = await self._fault("book", room)
        return self._act("book", ctx, fault, Booking(room, len(self.bookings) + 1))

    async def cancel(self, ctx, result, room):
        self.contexts.append(ctx)
        return self._act("cancel", ctx, await self._fault("cancel", room), result)

    def cancel_on_a_thread(self, ctx, result, room):
        self.contexts.append(ctx)
        return self._act("cancel", ctx, self._next_fault("cancel", room), result)

    def tool(self, name="book", **options):
        return tool(name=name, **{"policy": "write", "undo": self.cancel} | options)(self.book)

    def agent(self, *tools, model="scripted", context_window=None, **options):
        """With no `tools`, it has `book`, `mail`, and the two sub-agents."""
        model = ScriptedModel(self.reply, model=model, context_window=context_window)
        options = {"response_presentation": "direct"} | options
        return agent_of(model, *(tools or self.tools()), **options)

    def tools(self, **options):
        book = self.tool(**options)
        porter = self.agent(book, mail, name="porter").as_tool()
        return [book, mail, porter, self.agent(book, mail, porter, name="clerk").as_tool()]

    def reply(self, request):
        if request.purpose != "work":
            return "Summary."
        messages = list(request.messages)
        start = max(place for place, it in enumerate(messages) if it.role == "user")
        words = messages[start].text.partition(".")[0].split()
        turn = sum(it.role == "assistant" for it in messages[start:])
        if words[turn : turn + 1] == ["fail"] and self.is_down:
            return ModelError("authentication_failed", "The key has expired.")
        words = [it for it in words if it != "fail"][turn:]
        return [_call(it) for it in words[0].split("+")] if words else "Done."

    async def operate(self, run, item):
        """A host that approves, gives outside results, and reconciles from the hotel's books."""
        found = self._effects.get(("cancel" if "undo" in item.note else "book", item.call_id))
        if item.kind == "approval":
            await run.approve(item.call_id)
        elif item.kind == "external":
            await run.resolve(item.call_id, found)
        else:
            await run.reconcile(item.call_id, Happened(found) if found else NotHappened())

    async def finish(self, run):
        while (snapshot := await run.wait()).status == "waiting":
            await self.operate(run, snapshot.pending[0])
        return run

    def _next_fault(self, action, room):
        faults = self.faults.get((action, room))
        return faults.pop(0) if faults else None

    async def _fault(self, action, room):
        if not isinstance(fault := self._next_fault(action, room), asyncio.Event):
            return fault
        self.is_held.set()
        await fault.wait()
        return None

    def _act(self, action, ctx, fault, booking):
        if fault == "refuse":
            raise ToolError("The desk is closed.")
        if fault != "before":
            (self.bookings if action == "book" else self.cancellations).append(booking)
            self._effects[action, ctx.call_id] = booking
        if fault in ("before", "after"):
            raise ConnectionError("the line dropped")
        return booking if fault is None else fault


@tool(policy="write")
async def mail(room: str) -> str:
    return "sent"


def _call(word):
    name, _, rest = word.partition(":") if ":" in word else ("book", "", word)
    if name in ("clerk", "porter"):
        return call(name, task=rest.replace(",", " "))
    return call(name, room=rest)


async def ended(starting):
    """The Run that is being started, once it has ended or waits."""
    run = await starting
    await run.wait()
    return run


async def output(starting):
    return (await (await starting).result()).output


async def code_of(work):
    """The code of the error that it raises."""
    try:
        await work
    except Exception as error:
        return error.code
    raise AssertionError("It raised nothing.")


async def call_ids(run):
    """The ids of the tool calls that a Run or its sub-agents started, other than delegations."""
    events = [it.payload for it in await journal(run)]
    events = [getattr(it, "event", it) for it in events]
    started = [it for it in events if type(it).__name__ == "ToolStarted"]
    return [it.call_id for it in started if it.tool not in ("clerk", "porter")]


def told(agent):
    """The lines about undos in the model's latest request."""
    lines = [line for it in last_work_request(agent).messages for line in it.text.split("\n")]
    return [it for it in lines if it.startswith(("Undone: ", "Perhaps undone: "))]
