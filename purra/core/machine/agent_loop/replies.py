"""What the model's replies lead to: a turn of tool calls, the end of a step, or the answer."""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import tool_calls
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Changes, Tree
from purra.core.values import jsontext, prompts
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import Purpose
from purra.core.values.plans import WRAP_UP

# Decisions


def complete(run: AgentRunState) -> list[Payload]:
    final = public.OutputFinal(run.program.output, private=run.agent.presentation == "none")
    return [final, public.RunCompleted(run.spent.report())]


def stop_if_past_repair(run: AgentRunState) -> list[Payload]:
    answer = run.program.answer
    if not answer.invalid or answer.repairs <= run.agent.limits.repairs:
        return []
    message = (
        f"The model gave no valid output in {answer.repairs} tries. Simplify the type, or raise "
        "Limits(repairs=...)."
    )
    detail = "" if run.agent.presentation == "none" else f"The last fault: {answer.invalid}"
    return [private.RunStopping("invalid_output", message, detail=detail)]


def retract(run: AgentRunState) -> list[Payload]:
    attempt = run.program.answer.to_retract
    return [] if attempt is None else [public.OutputRetracted(attempt)]


# Changes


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
    message = Message("assistant", reply.text, provider_state=reply.provider_state)
    if (plan := loop.plan) and plan.step:
        gave_up = reply.text.lstrip(" \n*#").startswith(prompts.STEP_FAILED)
        plan.succeeded = plan.step == WRAP_UP or not (gave_up or plan.last_calls_failed)
        if plan.todo or not plan.succeeded:
            loop.add_message(message)
            if was_shown and not plan.succeeded:
                answer.to_retract = reply.attempt
            return
    if reply.invalid:
        answer.draft, answer.invalid = reply.text, reply.invalid
        answer.repairs += 1
    elif purpose == "work" and loop.presents:
        answer.draft = reply.text
    else:
        loop.add_message(message)
        is_typed = run.agent.output_schema is not None
        loop.output = jsontext.decode(jsontext.unwrap(reply.text)) if is_typed else reply.text
        answer.is_final, answer.invalid = True, None


def _tool_result(tree: Tree, run: AgentRunState, event: private.ToolResult) -> None:
    """The results join the conversation together, in the order of the calls, once all are in."""
    loop, call = run.program, tree.calls[event.call_id]
    earlier = call.result
    tool_calls.record_result(tree, event)
    if earlier and call.result:  # an uncertain write was reconciled after its Run had stopped
        for messages in loop.messages, loop.window.messages:
            messages[:] = [call.result if it is earlier else it for it in messages]
        return
    loop.unanswered -= 1
    if not loop.unanswered:
        for answered in run.calls:
            assert answered.result is not None
            loop.add_message(answered.result)
        if loop.plan:
            loop.plan.last_calls_failed = all(it.result and it.result.is_error for it in run.calls)
        run.calls = []


def _retracted(tree: Tree, run: AgentRunState, event: public.OutputRetracted) -> None:
    run.program.answer.to_retract = None


CHANGES: Changes = {private.ToolResult: _tool_result, public.OutputRetracted: _retracted}
