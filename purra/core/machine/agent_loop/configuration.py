"""Fits the loop to its Agent: when a Run begins, and again after a `setup` or an adoption."""

from msgspec.structs import replace

from purra.core.journal.private_events import ModelCompleted, RunRequest
from purra.core.machine.agent_loop import answers, planning, provider_states, retries
from purra.core.machine.agent_loop.state import AgentRunState, LoopState
from purra.core.machine.state import Tree
from purra.core.values import config, prompts, tokens
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message


def equip(loop: LoopState, agent: AgentSpec, request: RunRequest) -> None:
    """Set the instructions and the tools."""
    allowed, plan = request.allowed_tools, loop.plan
    loop.has_planner = agent.plans and request.planning_mode != "reactive"
    granted = loop.granted_tools = {
        tool.name: tool
        for tool in agent.tools
        if (allowed is None or tool.name in allowed)
        and (loop.has_planner or not tool.requires_planning)
    }
    text = prompts.instructions(
        agent.instructions, request.result_capacity_target_tokens, agent.output_schema
    )
    loop.instructions = (Message("system", text),) if text else ()
    loop.presents = agent.presentation == "model_live" and bool(granted) and not agent.output_schema
    if plan and (plan.step or plan.done or plan.failed):
        loop.offer(planning.tools_of_step(loop))
    else:
        may_ask_for_plan = loop.may_plan and agent.model.tools
        loop.offer((granted | planning.PLAN_TOOL) if may_ask_for_plan else granted)


def reconfigure(tree: Tree, run: AgentRunState, former: AgentSpec) -> None:
    loop, agent = run.program, run.agent
    window, presented = loop.window, loop.presents
    equip(loop, agent, run.request)
    was, now = config.requirements(former), config.requirements(agent)
    if was["output schema"] != now["output schema"] or (
        presented != loop.presents and not loop.answer.is_final
    ):
        _ask_for_another_answer(loop)
    if _model_names(former) != _model_names(agent):
        retries.forget(tree, run)
        window.undercount, window.compacted_at, window.overflowed = 0, 0, False
        window.refusal = None
    for messages in loop.messages, window.messages:
        owned = provider_states.with_owners(messages, former)
        messages[:] = provider_states.for_agent(owned, agent)
    # Either of these may yet become the answer.
    loop.answer.draft = _for_new_agent(loop.answer.draft, former, agent)
    loop.answer.blank = _for_new_agent(loop.answer.blank, former, agent)
    window.tokens = tokens.of_messages(window.messages)
    # Material goes just before the request, so it is too late once anything has followed that.
    if not former.gathers and tree.model_attempts:
        loop.has_gathered = True


def _for_new_agent(
    reply: ModelCompleted | None, former: AgentSpec, agent: AgentSpec
) -> ModelCompleted | None:
    if reply is None:
        return None
    message = Message("assistant", reply.text, provider_state=reply.provider_state)
    [message] = provider_states.for_agent(provider_states.with_owners([message], former), agent)
    return replace(reply, provider_state=message.provider_state)


def _ask_for_another_answer(loop: LoopState) -> None:
    """The one that it has is in the wrong form."""
    answers.withdraw(loop)
    if loop.plan and not loop.plan.todo and loop.plan.succeeded:
        loop.plan.succeeded = None


def _model_names(agent: AgentSpec) -> list[str]:
    return [model.model for model in agent.models]
