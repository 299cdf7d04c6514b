"""Turns the events of one Run into the blocks of its conversation, an event at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.workflow_events import StepResult, WorkflowAdvanced
from purra.core.values import jsontext
from purra.core.values.messages import Content, Message
from purra.core.values.plans import PlanStep
from purra.operations.time_texts import local_time


@dataclass(kw_only=True)
class Block:
    """`kind` names the macro that draws it. `version` is the `seq` at which it last changed."""

    kind: ClassVar[str]
    version: int = 0


@dataclass(kw_only=True)
class Said(Block):
    """A message of the Run's input, or one that it was steered with."""

    kind = "said"
    message: Message
    is_steer: bool = False
    is_unread: bool = False
    by: str | None = None


@dataclass(kw_only=True)
class Reply(Block):
    """What the model wrote in one call, or the Run's output.

    A "remark" came with tool calls. A "draft" was never shown to the user, and is "repeated" once
    the answer has the same text.
    """

    kind = "reply"
    state: Literal["writing", "shown", "remark", "draft", "repeated", "withdrawn", "cut", "answer"]
    chunks: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    is_json: bool = False
    is_private: bool = False

    @property
    def text(self) -> str:
        return "".join(self.chunks)


@dataclass(kw_only=True)
class ToolUse(Block):
    """A tool call. The rest of what is known of it is in `Tree.calls`."""

    kind = "tool_use"
    call_id: str
    progress: str = ""


@dataclass(kw_only=True)
class Step(Block):
    """A workflow's `flow.step` or `flow.undo`."""

    kind = "step"
    name: str
    result: Content | None = None
    code: str | None = None


@dataclass(kw_only=True)
class Plan(Block):
    kind = "plan"
    steps: Sequence[PlanStep]


@dataclass(kw_only=True)
class Note(Block):
    """Something that happened between the messages."""

    kind = "note"
    text: str
    is_fault: bool = False


B = TypeVar("B", bound=Block)


class Blocks:
    """The conversation of one Run. Blocks are only ever added, so each keeps its place."""

    def __init__(self, *, is_workflow: bool) -> None:
        self.all: list[Block] = []
        # The `seq` of the last event that may have changed any block or call, such as a crash.
        self.common_version = 0
        self._is_workflow = is_workflow
        self._replies: dict[int, Reply] = {}  # the latest, for each attempt
        self._uses: dict[str, ToolUse] = {}
        self._steps: dict[str, Step] = {}
        self._unread: list[Said] = []
        self._seq = 0  # that of the event that is being added

    def add(self, event: Payload, seq: int) -> None:
        self._seq = seq
        match event:  # these are most of a long journal, so they come first
            case public.OutputDelta():
                self._add_delta(event)
            case private.Reasoning(attempt=attempt) if attempt in self._replies:
                self._touch(self._replies[attempt]).reasoning.append(event.text)
            case _:
                self._add_message(event)
                self._add_reply(event)
                self._add_call(event)
                self._add_step(event)
                self._add_note(event)

    def _new(self, block: B) -> B:
        self.all.append(block)
        return self._touch(block)

    def _touch(self, block: B) -> B:
        block.version = self._seq
        return block

    def _add_message(self, event: Payload) -> None:
        match event:
            case private.RunConfigured(order=request) | private.ChildConfigured(order=request):
                for message in request.input:
                    self._new(Said(message=message))
            case private.MessageStored(messages=messages):
                for message in messages:
                    said = Said(message=message, is_steer=True, is_unread=True)
                    self._unread.append(self._new(said))
            case public.MessageReceived(by=by):
                for said in self._unread:
                    if said.version == self._seq - 1:
                        self._touch(said).by = by
            case private.MessageRead():
                for said in self._unread:
                    self._touch(said).is_unread = False
                self._unread.clear()

    def _add_delta(self, delta: public.OutputDelta) -> None:
        reply = self._replies.get(delta.attempt)
        if reply is None or reply.state != "writing":  # a reply that was held back is shown now
            reply = self._replies[delta.attempt] = self._new(Reply(state="writing"))
        self._touch(reply).chunks.append(delta.text)

    def _add_reply(self, event: Payload) -> None:
        match event:
            case private.ModelStarted(attempt=attempt, purpose="work" | "presentation"):
                self._replies[attempt] = self._new(Reply(state="writing"))
            case private.ModelCompleted(attempt=attempt) if attempt in self._replies:
                reply = self._touch(self._replies[attempt])
                reply.state = "remark" if event.calls else "shown" if reply.chunks else "draft"
                reply.chunks = [reply.text or event.text]
            case private.ModelFailed() | private.ModelDeferred() | private.QuotaRefused() if (
                event.attempt in self._replies
            ):
                self._cut_off([self._replies[event.attempt]])
            case public.OutputRetracted(attempt=attempt) if attempt in self._replies:
                if self._replies[attempt].state != "remark":
                    self._touch(self._replies[attempt]).state = "withdrawn"
            case public.OutputFinal():
                self._add_answer(event)
            case private.RunInterrupted() | private.RunContinued():
                self._cut_off(self._replies.values())
                self.common_version = self._seq

    def _cut_off(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if reply.state == "writing":
                self._touch(reply).state = "cut"

    def _add_answer(self, final: public.OutputFinal) -> None:
        is_json = not isinstance(final.output, str)
        text = jsontext.encode(final.output).decode() if is_json else final.output
        same = [it for it in self._replies.values() if it.text == text]
        same = [it for it in same if it.state in ("writing", "shown", "draft")]
        answer = same[-1] if same else self._new(Reply(state="answer", chunks=[text]))
        for it in self.all:
            if isinstance(it, Reply) and it.state == "draft" and it.text == text:
                self._touch(it).state = "repeated"
        self._touch(answer).state = "answer"
        answer.is_json, answer.is_private = is_json, final.private

    def _add_call(self, event: Payload) -> None:
        match event:
            case private.ModelCompleted(calls=calls):
                for call in calls:
                    self._use(call.call_id)
            case WorkflowAdvanced(asked=asked):
                for request in asked:
                    if request.call_id:
                        self._use(request.call_id)
            case public.ToolProgress(call_id=call_id, message=message):
                self._use(call_id).progress = message
            case private.ChildConfigured() | public.RunSleeping() | public.RunWoken():
                pass  # their `call_id` may be the parent's, or a step's
            case _ if call_id := getattr(event, "call_id", ""):
                self._use(call_id)  # no event asks for the calls of an undo

    def _use(self, call_id: str) -> ToolUse:
        if call_id not in self._uses:
            self._uses[call_id] = self._new(ToolUse(call_id=call_id))
        return self._touch(self._uses[call_id])

    def _add_step(self, event: Payload) -> None:
        match event:
            case public.PlanningCompleted(steps=steps):
                self._new(Plan(steps=steps))
            case public.StepStarted(step_id=step_id, goal=goal) if not self._is_workflow:
                self._note(f"Step {step_id}: {goal}")
            case public.StepStarted(step_id=step_id, goal=name) if step_id not in self._steps:
                self._steps[step_id] = self._new(Step(name=name))
            case StepResult(step_id=step_id) if step_id in self._steps:
                step = self._touch(self._steps.pop(step_id))
                step.result, step.code = event.content, event.code
                if step.name == "undo":  # which has changed the calls that it took back
                    self.common_version = self._seq
            case public.RunCompleted() | public.RunFailed() | public.RunCanceled() if self._steps:
                self.common_version = self._seq

    def _add_note(self, event: Payload) -> None:
        match event:
            case private.ModelFailed(code="interrupted"):
                pass  # the cancel, message or crash that cut it off is shown
            case private.ModelFailed(code=code, message=message, unsent=False):
                self._note(f"The model call failed with {code}: {message}", is_fault=True)
            case private.OutputRefused(reason=reason):
                self._note(f"on_output refused that answer: {reason}", is_fault=True)
            case private.RunRecovered():
                self._note("Its process died, and another took the Run over.", is_fault=True)
            case private.ContextCompacted():
                self._note("The conversation was compacted to fit the model's window.")
            case private.RunContinued():
                self._note("The retry starts here. Everything above is from the original Run.")
            case public.RunSleeping(until=until):
                self._note(f"It fell asleep until {local_time(until)}.")
            case public.RunCanceled(by=by):
                self._note(f"Canceled by {by}." if by else "Canceled.")
            case public.RunFailed(code=code):
                self._note(f"The Run failed with {code}.", is_fault=True)

    def _note(self, text: str, *, is_fault: bool = False) -> None:
        self._new(Note(text=text, is_fault=is_fault))
