"""A list of the writes in a summarised conversation, since a model's summary may leave them out."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from purra.core.values import prompts, tokens
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message, ToolCall

_KEY = "purra.writes"
# The Run's request follows the summary, and without this the model may start on it again.
_HEADING = "[A summary of the conversation so far, with any work done on the request below]"


class WriteList(Struct):
    """The latest writes in full, as (heading, fact), and a count of older ones by heading."""

    recent: list[tuple[str, str]] = msgspec.field(default_factory=list)
    older: dict[str, int] = msgspec.field(default_factory=dict)

    @staticmethod
    def carried_by(message: Message) -> "WriteList | None":
        """The list of an earlier summary. Gateways ignore a state that is not their own."""
        with suppress(msgspec.ValidationError, LookupError, TypeError):
            return msgspec.convert(message.provider_state[_KEY], WriteList)
        return None

    def note(self, messages: Iterable[Message], agent: AgentSpec) -> None:
        """Add each write in these messages that may have had an effect, and each undo."""
        harmless = {it.name for it in agent.tools if it.policy in ("read", "input")}
        calls: dict[str, ToolCall] = {}
        for message in messages:
            if prompts.is_undo_note(message):
                self.recent += [("an undo", it) for it in message.text.split("\n")[1:]]
            calls |= {call.id: call for call in message.tool_calls}
            call = calls.get(message.tool_call_id or "")
            if call and call.name not in harmless and (outcome := _outcome(message)):
                fact = prompts.write_fact(call.name, call.arguments, message.text)
                self.recent.append((f"{call.name} ({outcome})", fact))

    def shrink(self, most_tokens: int) -> None:
        """Reduce the oldest writes to counts, until the rest fit."""
        size = sum(tokens.of_text(fact) + 1 for _, fact in self.recent)
        while size > most_tokens and len(self.recent) > 1:
            heading, fact = self.recent.pop(0)
            self.older[heading] = self.older.get(heading, 0) + 1
            size -= tokens.of_text(fact) + 1

    def as_message(self, summary: str) -> Message:
        """The summary with this list below it. The message also carries the list as data."""
        lines = [_HEADING, summary]
        if self.recent:
            lines.append("[Calls with side effects that were already made]")
            lines += [f"{count} earlier calls to {name}" for name, count in self.older.items()]
            lines += [fact for _, fact in self.recent]
        state = {"recent": [list(pair) for pair in self.recent], "older": self.older}
        return Message("user", "\n".join(lines), provider_state={_KEY: state})


def _outcome(result: Message) -> str | None:
    if not result.is_error:
        return "done"
    if result.text == prompts.OUTCOME_UNKNOWN:
        return "outcome unknown"
    return "partly done" if prompts.ALREADY_WROTE in result.text else None
