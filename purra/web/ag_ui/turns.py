"""One Run's part of a thread: its messages, as a fold of its events.

It is given private events too, and takes from them only what `Session.messages` shows: what the
user said, and the public answers that a branch began with. All else comes from public events.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import Event
from purra.core.journal.public_events import Payload
from purra.core.values import jsontext
from purra.core.values.messages import Message
from purra.core.values.snapshot import SessionMessage
from purra.web.ag_ui import contents, ids
from purra.web.ag_ui.protocol import Json, ThreadMessage, present


class Added(Struct, frozen=True):
    """A user's message, a tool call, or the outcome of one."""

    message: ThreadMessage


class Written(Struct, frozen=True):
    """More of an assistant's text, which may be the first of that message."""

    message_id: str
    text: str


class Rewritten(Struct, frozen=True):
    """An earlier message has changed, or is gone."""


class Noted(Struct, frozen=True):
    """News that is no part of any message."""

    name: str
    value: Json


Change = Added | Written | Rewritten | Noted


class Turn:
    def __init__(self, run_id: str, stored_session: str) -> None:
        self.run_id, self._session = run_id, stored_session
        self.seq = 0
        self.ending: public.Ending | None = None
        self.typed_output: Any = None
        # The goal of the plan's step that is under way.
        self.step: str | None = None
        # By id, and in order. An assistant's text is kept as its chunks.
        self._messages: dict[str, ThreadMessage | list[str]] = {}
        # By the id of the call's message, which the outcome follows.
        self._outcomes: dict[str, ThreadMessage] = {}
        self._last_text_id: str | None = None
        self._branched_from: Iterable[SessionMessage] = ()
        self._is_typed = self._is_undo = False
        self._said = 0

    def messages(self) -> list[ThreadMessage]:
        found = []
        for id, it in self._messages.items():
            if isinstance(it, list):
                it = ThreadMessage(id, "assistant", "".join(it))
            found.append(it)
            if id in self._outcomes:
                found.append(self._outcomes[id])
        return found

    def apply(self, event: Event) -> list[Change]:
        self.seq = event.seq
        if event.visibility == "public":
            return self._apply_output(event.payload) or self._apply_call(event.payload)
        return self._apply_input(event.payload)

    # What the user said

    def _apply_input(self, event: Payload) -> list[Change]:
        match event:
            case private.RunUndoing():
                self._is_undo = True
            case private.RunRewound():
                self._branched_from = event.branched_from or ()
                return [Rewritten()]
            case private.RunContinued():  # a retry, which takes its origin's place
                return [Rewritten()]
            case private.RunConfigured() if not self._is_undo:
                agent = event.agents[0]
                self._is_typed = agent.output_schema is not None
                copied = self._copy_branch(shows_answers=agent.presentation != "none")
                return copied + self._say(event.order.input, self.run_id)
            case private.MessageStored():
                return self._say(event.messages, event.key)
            case private.RunInherited():
                return [it for inherited in event.events for it in self._apply_input(inherited)]
        return []

    def _copy_branch(self, *, shows_answers: bool) -> list[Change]:
        for number, said in enumerate(self._branched_from):
            if shows_answers or said.role == "user":
                id = ids.make(self.run_id, "branch", number)
                self._add(ThreadMessage(id, said.role, contents.for_client(said.content)))
        return [Rewritten()] if self._branched_from else []

    def _say(self, messages: Iterable[Message], key: str | None) -> list[Change]:
        changes, clients_id = list[Change](), ids.message_id(self._session, key)
        for message in (it for it in messages if it.role == "user"):
            self._said += 1
            id = clients_id or ids.make(self.run_id, "user", self._said)
            changes += self._add(ThreadMessage(id, "user", contents.for_client(message.content)))
            clients_id = None  # `on_input` may have made several messages of one
        return changes

    # What the assistant said

    def _apply_output(self, event: Payload) -> list[Change]:
        match event:
            case public.OutputDelta() if event.text:
                return self._write(ids.make(self.run_id, "text", event.attempt), event.text)
            case public.OutputRetracted():
                was_shown = self._messages.pop(ids.make(self.run_id, "text", event.attempt), None)
                return [Rewritten()] if was_shown else []
            case public.OutputFinal() if not self._is_undo:
                return self._answer(event.output)
            case public.PlanningProgress():
                return [Noted("purra.planning", {"text": event.text})]
            case public.StepStarted():
                self.step = event.goal
            case public.StepCompleted() | public.StepFailed() | public.StepInterrupted():
                self.step = None
            case public.RunCompleted() | public.RunFailed() | public.RunCanceled():
                self.ending, self.step = event, None
        return []

    def _write(self, id: str, text: str) -> list[Change]:
        chunks = self._messages.setdefault(id, [])
        assert isinstance(chunks, list)
        chunks.append(text)
        self._last_text_id = id
        return [Written(id, text)]

    def _answer(self, output: Any) -> list[Change]:
        """Give the answer whole, unless it has just been streamed."""
        text = jsontext.encode(output).decode() if self._is_typed else output
        self.typed_output = output if self._is_typed else None
        streamed = self._messages.get(self._last_text_id or "")
        if not text or (isinstance(streamed, list) and "".join(streamed) == text):
            return []
        return self._write(ids.make(self.run_id, "text", "final"), text)

    # Tool calls

    def _apply_call(self, event: Payload) -> list[Change]:
        match event:
            case public.ToolStarted():
                return self._call(event.call_id, event.tool)
            case (
                public.ApprovalRequested()
                | public.ApprovalAmended()
                | public.InputRequested()
                | public.ToolUncertain()
            ):
                return self._call(event.call_id, event.tool, event.arguments)
            case public.RunWaiting():  # it shows the arguments of a call that has returned `Later`
                calls = (self._call(it.call_id, it.tool, it.arguments) for it in event.pending)
                return [it for changes in calls for it in changes]
            case public.ToolProgress():
                id = call_id(self.run_id, event.call_id)
                value = present(toolCallId=id, message=event.message, fraction=event.fraction)
                return [Noted("purra.progress", value)]
            case public.ToolCompleted():
                return self._settle(event.call_id, event.tool, {"status": "completed"})
            case public.ToolFailed():
                outcome = {"status": "failed", "code": event.code}
                return self._settle(event.call_id, event.tool, outcome)
        return []

    def _call(self, name: str, tool: str, arguments: Json | None = None) -> list[Change]:
        """Each call is a message of its own. Until its `arguments` are public, it shows none."""
        id = call_id(self.run_id, name)
        tool = f"undo:{tool}" if self._is_undo else tool  # or it would look like a second write
        function = {"name": tool, "arguments": jsontext.encode(arguments or {}).decode()}
        call = {"id": id, "type": "function", "function": function}
        message = ThreadMessage(id, "assistant", tool_calls=[call])
        if id not in self._messages:
            return self._add(message)
        if arguments is None or self._messages[id] == message:
            return []
        self._messages[id] = message
        return [Rewritten()]

    def _settle(self, name: str, tool: str, outcome: Json) -> list[Change]:
        id, text = call_id(self.run_id, name), jsontext.encode(outcome).decode()
        message = ThreadMessage(ids.make(self.run_id, "outcome", name), "tool", text, None, id)
        self._outcomes[id] = message
        return [*self._call(name, tool), Added(message)]

    def _add(self, message: ThreadMessage) -> list[Change]:
        self._messages[message.id] = message
        return [Added(message)]


def call_id(run_id: str, name: str) -> str:
    """The `toolCallId` of the call whose id in that Run is `name`."""
    return ids.make(run_id, "call", name)
