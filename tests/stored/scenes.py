"""The Runs in a stored fixture."""

from purra import (
    Budgets,
    Context,
    Finish,
    Happened,
    Image,
    Message,
    ModelError,
    Plan,
    PlanStep,
    ReasoningDelta,
    Retries,
    ToolContext,
    tool,
)
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call
from purra.tools import ask_user
from tests.support import agent_of, first, forever

# The stored Runs began in this mode, and a Run resumes only in the mode that it began in.
PRESENTATION = "direct"


def build(repository, ledger, *, writing=False):
    """While `writing`, calls go wrong in the ways that the fixture records."""
    flaky = {"retry", "again", "a", "b"} if writing else set()

    def fails_once(name):
        failing = name in flaky
        flaky.discard(name)
        return failing

    @tool(policy="read")
    async def look(ctx: ToolContext):
        await ctx.progress("looking", fraction=0.5)
        return {"status": "已发货\x00"}

    async def pay(order: str):
        ledger.append(order)
        if fails_once(order):
            raise ConnectionError
        return "paid"

    def reply(request):
        scene, last = (
            [m.text for m in request.messages if m.role == "user"][-1],
            request.messages[-1],
        )
        if fails_once(scene):
            return ["Hm", ModelError("provider_error", "busy", retryable=True)]
        if scene == "interrupted":
            return ["Half", forever] if writing else "Whole."
        if last.role == "tool" or scene not in CALLS:
            return [
                ReasoningDelta("so"),
                "Done",
                ".",
                Finish("stop", provider_state={"signature": "c2ln"}),
            ]
        return CALLS[scene]

    tools = [
        look,
        ask_user,
        tool(policy="write")(pay),
        tool(policy="write", name="repay", idempotent=True)(pay),
        tool(policy="confirm", name="refund")(pay),
    ]
    return agent_of(
        reply,
        *tools,
        repository=repository,
        retries=Retries(backoff_s=0),
        instructions="Help.",
        response_presentation=PRESENTATION,
    )


CALLS = {
    "completed": [
        call("look"),
        call("nonesuch"),
        call("ask_user", question="Sure?"),
        call("repay", order="again"),
        call("refund", order="a"),
    ],
    "approval": call("refund", order="c"),
    "uncertain": call("pay", order="b"),
    "question": call("ask_user", question="Which?"),
    "canceled": call("refund", order="d"),
}


def build_planner(repository, ledger):
    """An agent that gathers context, plans badly and then well, delegates, and compacts."""
    child = build(repository, ledger)

    class Planner:
        def __init__(self, tasks):
            self.tasks = tasks

        async def plan(self, request):
            self.tasks.progress(await self.tasks.call([Message("user", "think")]))
            if request.failed:
                return Plan([PlanStep("2", "delegate", tools=["agent"])])
            return Plan([PlanStep("1", "give up")] if request.problem else [])

    def reply(request):
        last = request.messages[-1]
        if request.purpose == "compaction":
            return ModelError("quota_exceeded", "") if "mute" in last.text else "Summary."
        if "give up" in last.text and request.purpose == "work":
            return "FAILED"
        if "delegate" in last.text and request.purpose == "work":
            return call("agent", task="approval")
        return call("make_plan") if last.text == "planned" else "Done."

    return agent_of(
        ScriptedModel(reply, context_window=2000, images=True),
        child.as_tool(),
        name="planner",
        response_presentation=PRESENTATION,
        repository=repository,
        planner_factory=Planner,
        context=Context(providers=[lambda request: "Material."]),
    )


async def finish(run):
    while (snapshot := await run.wait()).status == "waiting":
        item = snapshot.pending[0]
        if item.kind == "approval":
            await run.approve(item.call_id, by="ana")
        elif item.kind == "input":
            await run.answer(item.call_id, "yes", by="ana")
        else:
            await run.reconcile(item.call_id, Happened("paid"), by="ana")
    return snapshot


async def write(location):
    async with (
        open_repository(location) as repository,
        build(repository, [], writing=True) as agent,
    ):

        def submit(scene, **options):
            return agent.submit(scene, run_id=scene, scope={"tenant": "t"}, **options)

        await finish(await submit("completed", session="s"))
        await finish(await submit("retry"))
        await finish(await submit("failed", budgets=Budgets(1)))
        for scene in "approval", "uncertain", "question", "canceled":
            await (run := await submit(scene)).wait()
        await run.cancel(by="ana")
        await submit("queued", start=False)
        await first(await submit("interrupted"), "output.delta")

        planner = build_planner(repository, [])
        await finish(await planner.submit("planned", run_id="planned"))
        await (await planner.submit("planned", run_id="child waits")).wait()
        picture = Message("user", ["\ud83c", Image(b"\x89PNG")])
        await finish(await planner.submit([picture], run_id="picture"))
        for word in "long", "mute":
            history = [Message(role, f"{word} " * 650) for role in ("user", "assistant")]
            await finish(
                await planner.submit([*history, Message("user", "so?")], run_id=word, session=word)
            )
