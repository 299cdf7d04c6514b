"""The client's copy of a thread, and the events that keep it the same as the store's.

Most events can only add to the end of that copy. After any other change it is *stale*, and nothing
more is sent until a snapshot, which has the whole thread. That is costly, so a client whose copy is
right gets none.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from purra.web.ag_ui.protocol import Json, ThreadMessage, event
from purra.web.ag_ui.turns import Added, Change, Noted, Written


class ClientCopy:
    def __init__(
        self, messages: Sequence[ThreadMessage], new: Iterable[ThreadMessage], *, is_stale: bool
    ) -> None:
        self.is_stale = is_stale
        # Its new messages, until the journal has shown them. An earlier snapshot would drop them.
        self._unconfirmed = deque(new)
        self._order = _order(messages)
        self._open_text: str | None = None
        self._open_step: str | None = None

    @property
    def needs_snapshot(self) -> bool:
        return self.is_stale and not self._unconfirmed

    def stop_confirming(self) -> None:
        """The journal has been read to its end, so a message that it has not shown is elsewhere."""
        self.is_stale |= bool(self._unconfirmed)
        self._unconfirmed.clear()

    def show(self, change: Change) -> list[Json]:
        if isinstance(change, Noted):
            return [event("CUSTOM", name=change.name, value=change.value)]
        if self._unconfirmed:
            self._confirm(change)
        elif self.is_stale:
            pass
        elif isinstance(change, Written):
            return self._write(change.message_id, change.text)
        elif isinstance(change, Added) and not isinstance(change.message.content, list):
            return self._add(change.message)
        else:
            self.is_stale = True
        return []

    def show_step(self, step: str | None) -> list[Json]:
        before, self._open_step = self._open_step, step
        if step == before:
            return []
        ends = [] if before is None else [event("STEP_FINISHED", stepName=before)]
        return ends + ([] if step is None else [event("STEP_STARTED", stepName=step)])

    def snapshot(self, messages: list[ThreadMessage], *, may_go_on: bool) -> list[Json]:
        """If the last text `may_go_on`, it follows the snapshot as a message that is still open."""
        events = self._end_text()
        last = messages[-1] if messages and may_go_on else None
        begun = last if last and last.role == "assistant" and last.content else None
        whole = messages[:-1] if begun else messages
        order = _order(whole)
        remaining = set(order)
        kept = [id for id in self._order if id in remaining]
        # The client leaves the messages that it has where they are, and puts the others after them.
        if kept != order[: len(kept)]:
            events.append(event("MESSAGES_SNAPSHOT", messages=[]))
        events.append(event("MESSAGES_SNAPSHOT", messages=whole))
        self._order, self.is_stale = order, False
        return events + (self._write(begun.id, begun.content) if begun else [])

    def close(self) -> list[Json]:
        """The client refuses an ending while a text or a step is open."""
        return self._end_text() + self.show_step(None)

    def _confirm(self, change: Change) -> None:
        expected = self._unconfirmed[0]
        if isinstance(change, Added) and change.message.id == expected.id:
            self._unconfirmed.popleft()
        self.is_stale |= change != Added(expected)

    def _write(self, id: str, text: str) -> list[Json]:
        events = []
        if id != self._open_text:
            events = self._end_text()
            events.append(event("TEXT_MESSAGE_START", messageId=id, role="assistant"))
            self._open_text = id
            if id not in self._order:
                self._order.append(id)
        return [*events, event("TEXT_MESSAGE_CONTENT", messageId=id, delta=text)]

    def _end_text(self) -> list[Json]:
        id, self._open_text = self._open_text, None
        return [] if id is None else [event("TEXT_MESSAGE_END", messageId=id)]

    def _add(self, message: ThreadMessage) -> list[Json]:
        id = message.id
        if message.role == "tool":
            result = {"toolCallId": message.tool_call_id, "content": message.content}
            return [event("TOOL_CALL_RESULT", messageId=id, role="tool", **result)]
        self._order.append(id)
        if message.role == "user":  # the assistant's text goes on beside it
            return [
                event("TEXT_MESSAGE_START", messageId=id, role="user"),
                event("TEXT_MESSAGE_CONTENT", messageId=id, delta=message.content),
                event("TEXT_MESSAGE_END", messageId=id),
            ]
        tool = message.tool_calls[0]["function"]
        return [
            *self._end_text(),
            event("TOOL_CALL_START", toolCallId=id, toolCallName=tool["name"], parentMessageId=id),
            event("TOOL_CALL_ARGS", toolCallId=id, delta=tool["arguments"]),
            event("TOOL_CALL_END", toolCallId=id),
        ]


def _order(messages: Iterable[ThreadMessage]) -> list[str]:
    """The client itself moves each outcome to its call, so their places do not count."""
    return [it.id for it in messages if it.role != "tool"]
