"""Two host activities that change what the model is shown: gathering material, and compacting."""

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine.agent_loop import host_activities, input_bound, model_budget
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.state import Changes, Tree
from purra.core.values import prompts, tokens
from purra.core.values.messages import Message

# Decisions


def gather(run: AgentRunState) -> list[Payload]:
    is_due = run.agent.gathers and not run.program.has_gathered
    return [private.ContextGathering()] if is_due else []


def compact(run: AgentRunState) -> list[Payload]:
    if run.program.window.refusal:  # the compaction that it called for was interrupted
        return [private.ContextCompacting(forced=True)]
    size = current_model(run).context_window
    if size and run.agent.compacts and _is_nearly_full(run, size):
        return [private.ContextCompacting()]
    return []


def _is_nearly_full(run: AgentRunState, size: int) -> bool:
    """A quarter of the window is kept for the reply.

    The request must also have grown since the last compaction, or one that freed little would be
    repeated before every model call.
    """
    used = model_budget.input_tokens(run)
    window = run.program.window
    grown = used if window.is_new_model and run.program.model_index else used - window.compacted_at
    return used > size * 3 // 4 and (grown > size // 10 or (used >= size and grown > 0))


# Changes


def _gathered(tree: Tree, run: AgentRunState, event: private.ContextGathered) -> None:
    host_activities.settle(tree, run)
    run.program.has_gathered = True
    if event.text:
        # It goes just before the user's request. Any earlier would spoil the provider's cache.
        window, input = run.program.window, run.request.input
        message = window.pinned["material"] = Message("user", prompts.material(event.text))
        from_user = [index for index, it in enumerate(input) if it.role == "user"]
        start = len(window.messages) - len(input)
        window.messages.insert(place := start + (from_user[-1] if from_user else 0), message)
        window.tokens += tokens.of_message(message)
        window.uncount_from(place)


def _compacting(tree: Tree, run: AgentRunState, event: private.ContextCompacting) -> None:
    host_activities.announce(tree, run, event)
    loop = run.program
    loop.window.compacting_for = loop.model_index
    if event.forced and loop.failure:  # this compaction is the response to that failure
        loop.window.refusal, loop.failure = loop.failure, None
        loop.tries = loop.tries if loop.model_index else None


def _compacted(
    tree: Tree, run: AgentRunState, event: private.ContextCompacted | private.ContextKept
) -> None:
    host_activities.settle(tree, run)
    window = run.program.window
    if isinstance(event, private.ContextCompacted):
        window.counted = input_bound.counts_after_compaction(run, event.messages)
        window.messages, window.tokens = list(event.messages), tokens.of_messages(event.messages)
        window.inherited, window.was_compacted, window.undercount = None, True, 0
        window.overflowed = event.forced
    elif window.refusal:
        window.overflowed = True
    window.compacted_at, window.refusal = model_budget.input_tokens(run), None
    window.compacting_for, window.is_new_model = 0, False


CHANGES: Changes = {
    private.ContextGathering: host_activities.announce,
    private.ContextGathered: _gathered,
    private.ContextCompacting: _compacting,
    private.ContextCompacted: _compacted,
    private.ContextKept: _compacted,
}
