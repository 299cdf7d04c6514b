"""The most tokens that a model can count in the Run's next request.

It is that model's count of an earlier request, plus a bound on all that has been added since. So it
is loose only by one turn, however long the conversation is. A completed Run leaves its counts on
its answer, for the next Run of its session.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec

from purra.core.journal.private_events import ModelCompleted
from purra.core.machine.agent_loop import host_activities, provider_states
from purra.core.machine.agent_loop.state import AgentRunState, Counted, Window, current_schema
from purra.core.values import jsontext, token_bounds, tokens
from purra.core.values.messages import Message

_NOTHING_COUNTED = Counted(tokens=0, messages=0, preamble="")


def most_tokens(run: AgentRunState, model_index: int, added: Sequence[Message]) -> int:
    """`added` has any messages that the request will hold beyond those of today's state."""
    loop, agent = run.program, run.agent
    if task := host_activities.current_task(run):
        return task.most_tokens + agent.limits.overhead_tokens
    counted = loop.window.counted.get(provider_states.name(agent, model_index), _NOTHING_COUNTED)
    most, follow_up = counted.tokens, loop.answer.follow_up(agent.output_schema)
    uncounted = [*loop.window.messages[counted.messages :], *follow_up, *added]
    if counted.preamble != _preamble(run):
        uncounted += loop.instructions
        most += token_bounds.of_json(loop.tool_specs) + token_bounds.of_json(current_schema(run))
        most += agent.limits.overhead_tokens
    window = agent.model_at(model_index).context_window
    return most + token_bounds.of_messages(uncounted, agent.limits, window)


def note_count(run: AgentRunState, model_index: int, reply: ModelCompleted) -> None:
    """Keep the provider's count of the request that this reply answers."""
    loop, usage = run.program, reply.usage
    if usage is None or loop.answer.draft is not None:  # then it may have been sent no tools
        return
    # A state may stand for reasoning that the provider keeps, and counts as input from now on.
    reasoning = (usage.reasoning_tokens or 0) if reply.provider_state is not None else 0
    loop.window.counted[provider_states.name(run.agent, model_index)] = Counted(
        tokens=usage.input_tokens + reasoning,
        messages=len(loop.window.messages),
        preamble=_preamble(run),
    )


def counts_after_compaction(run: AgentRunState, kept: Sequence[Message]) -> dict[str, Counted]:
    """A count still bounds any of the messages that it covered. It is kept if that is tighter."""
    window, limits, counts = run.program.window, run.agent.limits, {}
    for name, counted in window.counted.items():
        covered = Counter(map(jsontext.encode, window.messages[: counted.messages]))
        most = counted.tokens
        for message in kept:
            covered[key := jsontext.encode(message)] -= 1
            most += token_bounds.of_messages([message], limits, None) if covered[key] < 0 else 0
        if most < token_bounds.of_messages(kept, limits, None):
            counts[name] = Counted(tokens=most, messages=len(kept), preamble=counted.preamble)
    return counts


def with_counts(answer: Message, window: Window) -> Message:
    """The last message of a completed Run, as its session keeps it."""
    note = len(window.messages), window.tokens, window.counted
    return provider_states.with_note(answer, msgspec.to_builtins(note))


def inherited_counts(history: Sequence[Message]) -> dict[str, Counted]:
    """The latest that a session has, unless the history that they were made of has changed."""
    for end in range(len(history), 0, -1):
        if note := provider_states.note_of(history[end - 1]):
            with suppress(msgspec.ValidationError):
                *size, counted = msgspec.convert(note, tuple[int, int, dict[str, Counted]])
                return counted if size == [end, tokens.of_messages(history[:end])] else {}
    return {}


def _preamble(run: AgentRunState) -> str:
    """A digest of all that a request holds beside its conversation."""
    preamble = run.program.instructions, run.program.tool_specs, current_schema(run)
    return sha256(jsontext.encode(preamble)).hexdigest()[:32]
