"""The Agents that write the Runs, and that resume them. A Run's input names its script."""

from purra import (
    Ask,
    Happened,
    Hooks,
    Later,
    Price,
    Quota,
    ReasoningDelta,
    Setup,
    Sleep,
    tool,
)
from purra.testing import ScriptedModel, call
from tests.support import agent_of, forever

DAY_S = 86_400
# A crash takes this long to write, and a busy machine must not lose the lease before it.
LEASE_S = 3
QUOTA = Quota("tenant", per="month", cost="50", tokens=10**9, requests=1000)
# Long enough that the Agent's description is kept in the table `specs`.
INSTRUCTIONS = "Be brief, and be kind. " * 50
ANSWER = [ReasoningDelta("Let me "), ReasoningDelta("see."), "Do", "ne."]

# The turns before the answer. Each that is left unfinished has made a write, which must not repeat.
SCRIPTS = {
    "book": [call("book", seat="1A")],
    "book three": [[call("book", seat=it) for it in ("first", "slow", "last")]],
    "refund": [call("book", seat="2A"), call("refund", cents=700)],
    "refund today": [call("book", seat="3A"), call("refund", cents=5, expires_s=DAY_S)],
    "refund now": [call("refund", cents=5, expires_s=0.01)],
    "export": [call("export"), call("book", seat="after the export")],
    "nap": [call("book", seat="4A"), call("nap"), call("book", seat="after the nap")],
    "queue": [call("book", seat="after the queue")],
    "schedule": [call("book", seat="after the start")],
    "crash": [call("book", seat="5A"), call("book", seat="after the crash")],
}


def reply(request):
    turns = 0
    for message in reversed(request.messages):
        if message.role == "user" and message.text in SCRIPTS:
            script = SCRIPTS[message.text]
            return script[turns] if turns < len(script) and request.purpose == "work" else ANSWER
        turns += message.role == "assistant"
    return ANSWER


def tools(ledger):
    async def release(ctx, result: str, seat: str):
        ledger.append(f"released {seat}")
        return Later() if seat == "slow" else None

    @tool(policy="write", undo=release)
    async def book(seat: str) -> str:
        ledger.append(seat)
        return "booked"

    async def ask(ctx, cents, expires_s):
        return Ask("Is it owed?", expires_s=expires_s)

    @tool(policy="write", review=ask)
    async def refund(cents: int, expires_s: float | None = None) -> str:
        ledger.append(f"refunded {cents}")
        return "refunded"

    @tool(policy="write")
    async def export() -> Later:
        ledger.append("exported")
        return Later()

    @tool(policy="read")
    async def nap() -> Sleep:
        return Sleep(DAY_S, "A day has passed.")

    return book, refund, export, nap


def desk(repository, ledger):
    return agent_of(
        reply,
        *tools(ledger),
        name="desk",
        instructions=INSTRUCTIONS,
        response_presentation="model_live",
        repository=repository,
    )


def metered(repository, ledger, *, hangs=False):
    """It has a price and a quota. If it `hangs`, its model does so after the first tool call."""

    def maybe_reply(request):
        return ["Hm", forever] if hangs and request.messages[-1].role == "tool" else reply(request)

    return agent_of(
        ScriptedModel(maybe_reply, price=Price("3", "15")),
        tools(ledger)[0],
        name="metered",
        hooks=Hooks(setup=lambda ctx: Setup(quotas=[QUOTA])),
        response_presentation="direct",
        repository=repository,
    )


async def finish(run):
    """Be the Run's host until it ends."""
    while (snapshot := await run.wait()).status == "waiting":
        await decide(run, snapshot.pending[0])
    return snapshot


async def decide(run, item):
    if item.kind == "approval":
        await run.approve(item.call_id, by="ana")
    elif item.kind == "input":
        await run.answer(item.call_id, "yes", by="ana")
    elif item.kind == "external":
        await run.resolve(item.call_id, "arrived", by="webhook")
    else:
        await run.reconcile(item.call_id, Happened("paid"), by="ana")
