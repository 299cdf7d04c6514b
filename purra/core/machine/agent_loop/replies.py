"""What the model's replies lead to: a turn of tool calls, the end of a step, or the answer."""

from purra.core.journal import private_events as private
from purra.core.machine import phases, tool_calls
from purra.core.machine.agent_loop import answers
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Changes, Tree
from purra.core.values import extraction, prompts
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import Purpose
from purra.core.values.plans import ANSWER, WRAP_UP


def open_turn(tree: Tree, run: AgentRunState, reply: private.ModelCompleted) -> None:
    """Take a reply that asks for tool calls."""
    loop, echoes = run.program, []
    for request in reply.calls:
        tool_calls.add(
            tree, run, request, None if request.fault else loop.offered_tools[request.tool]
        )
        echoes.append(ToolCall(request.echo_id or request.call_id, request.tool, request.arguments))
        tree.echo_ids.add(echoes[-1].id)
    loop.unanswered = len(echoes)
    state = reply.provider_state
    loop.add_message(
        Message("assistant", reply.text, tool_calls=tuple(echoes), provider_state=state)
    )


def take_text(
    run: AgentRunState, reply: private.ModelCompleted, purpose: Purpose, *, was_shown: bool
) -> None:
    """Take a reply with no tool calls: a report on a step, a draft, or the answer."""
    loop, answer = run.program, run.program.answer
    if (plan := loop.plan) and plan.step:
        gave_up = reply.text.lstrip(" \n*#").startswith(prompts.STEP_FAILED)
        plan.succeeded = plan.step in (WRAP_UP, ANSWER) or not (gave_up or plan.last_calls_failed)
        if plan.todo or not plan.succeeded:
            answer.extracted = None
            if extraction.is_blank(reply.text):
                answers.hold_blank(run, reply, was_shown=was_shown)
                return
            loop.add_reply(reply)
            if was_shown and not plan.succeeded:
                answer.to_retract = reply.attempt
            return
    answers.take(run, reply, purpose, was_shown=was_shown)


def reopen_turn(tree: Tree, run: AgentRunState) -> None:
    """Open again the calls of its last turn that a stop kept from running, for an ended Run.

    A deploy passes over the calls of such a Run. So one whose tool has changed keeps its result,
    and the others are reviewed again.
    """
    loop, results = run.program, set[int]()
    for message in reversed(loop.messages):
        if message.role != "tool":
            break
        results.add(id(message))
    calls = [it for it in tree.calls.values() if id(it.result) in results]
    stopped = [it for it in calls if it.has_failed and it.content in prompts.STOPPED_RESULTS]
    stopped = [it for it in stopped if it.tool and it.tool == loop.offered_tools.get(it.tool_name)]
    if not stopped:
        return
    for _ in calls:
        loop.remove_last_message()
    for call in stopped:
        call.result = call.content = None
        if tree.has_changed_config and not call.attempts:
            call.review = None
        phases.set_phase(tree, call.id, "ready")
    run.calls, loop.unanswered = calls, len(stopped)


def _tool_result(tree: Tree, run: AgentRunState, event: private.ToolResult) -> None:
    """The results join the conversation together, in the order of the calls, once all are in."""
    loop, call = run.program, tree.calls[event.call_id]
    earlier = call.result
    tool_calls.record_result(tree, event)
    if earlier and call.result:  # an uncertain write was reconciled after its Run had stopped
        for messages in loop.messages, loop.window.messages:
            messages[:] = [call.result if it is earlier else it for it in messages]
        loop.window.counted = {}
        return
    loop.unanswered -= 1
    if not loop.unanswered:
        for answered in run.calls:
            assert answered.result is not None
            loop.add_message(answered.result)
        if loop.plan:
            loop.plan.last_calls_failed = all(it.result and it.result.is_error for it in run.calls)
        run.calls = []


CHANGES: Changes = {private.ToolResult: _tool_result}
