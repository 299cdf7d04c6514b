"""Puts recorded text to today's `on_input` and `on_result`, unless a hook has already changed it.

The original of such a text is stored nowhere, and a hook need not leave its own output alone.
"""

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import submission
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError, Refused
from purra.core.values.messages import Message
from purra.engine import hook_calls
from purra.engine.runtime import AgentRuntime
from purra.hooks import RunContext
from purra.testing.playback import outcomes
from purra.testing.playback.actions import call_place
from purra.testing.playback.comparison import diverged

_WITH_A_RESULT = (
    private.ToolResult,
    private.ToolSleeping,
    private.ToolDelivered,
    private.ToolReported,
)


async def of_input(
    runtime: AgentRuntime,
    agent: AgentSpec,
    tree: Tree,
    run: RunState,
    messages: tuple[Message, ...],
    is_filtered: bool,
) -> tuple[Message, ...]:
    """`agent` describes today's Agent, with the model that its `setup` has given it so far."""
    try:
        submission.to_messages(agent, messages)
    except PurraError as error:
        raise diverged(run, "the input", "is taken", f"is refused: {error.message}") from None
    hook = runtime.hooks.on_input
    if is_filtered and hook is None:
        raise diverged(run, "the input", "is filtered by on_input", "has no such hook")
    if is_filtered or hook is None:
        return messages
    context = RunContext[object](
        run_id=run.id,
        session=tree.session,
        scope=run.request.scope,
        labels=tree.root.request.labels,
        deps=runtime.deps,
    )
    try:
        return await hook_calls.filter_input(hook, context, agent, messages)
    except Refused as refusal:
        raise diverged(run, "the input", "is taken", f"is refused: {refusal.message}") from None


async def of_result(
    hooks: hook_calls.RunHooks, call: Call, event: Payload, former: AgentSpec, had_hook: bool
) -> Payload:
    """The journal does not say which results `on_result` has changed, only that it saw them."""
    if not isinstance(event, _WITH_A_RESULT):
        return event
    has_hook = any(hooks.covering("on_result"))
    if had_hook and not has_hook:
        raise diverged(hooks.run, call_place(call), "is filtered by on_result", "has no such hook")
    content = outcomes.fitted(hooks.run, call, event.content, former)
    if has_hook and not had_hook:
        content = await hooks.filter_or_withhold(call.tool_name, content)
    return replace(event, content=content)
