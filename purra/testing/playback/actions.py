"""What a Run does that is worth comparing. A hook that changes nothing is no action."""

import json
from dataclasses import replace
from typing import NamedTuple

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.workflow_events import StepRequest, WorkflowAdvanced
from purra.core.machine.agent_loop.host_activities import current_task
from purra.core.machine.agent_loop.model_calls import current_attempt
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.recording import current_request
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.workflow.state import WorkflowState
from purra.core.values.messages import Message
from purra.core.values.model import ModelRequest
from purra.engine.executions.execution import in_words
from purra.testing.playback.differences import Kind

_PURPOSES = {
    "work": "calls the model",
    "presentation": "has the model present its answer",
    "planning": "has the model make a plan",
    "compaction": "has the model summarise the conversation",
}


class Sent(NamedTuple):
    """A model call."""

    model: str
    request: ModelRequest
    # A digest of a task's prompt. An older journal has this, and not the prompt.
    task_key: str | None
    # Whether its messages are stored in the journal, with whatever they quote of earlier Runs.
    has_copies: bool
    # What its generation limit depends on, other than the size of the text.
    limit_settings: object


class Action(NamedTuple):
    """`subject` is the id of the Run or the tool call, each of which has its own series of these.

    Two are the same if their `identity` is, or else their `words`.
    """

    subject: str
    run: RunState
    where: str
    words: str
    identity: object = None
    kind: Kind = "action"
    sent: Sent | None = None
    is_stop: bool = False

    def is_same(self, other: "Action") -> bool:
        return (self.identity or self.words) == (other.identity or other.words)


def actions_in(tree: Tree, run: RunState, event: Payload) -> list[Action]:
    """Those of an event that has just been applied."""
    if isinstance(event, WorkflowAdvanced):
        return _of_activation(run, event)
    call = tree.calls.get(getattr(event, "call_id", None) or "")
    action = _of_call(tree, run, call, event) if call else _of_run(tree, run, event)
    return [action] if action else []


def place_in(run: RunState, place: str) -> str:
    return f"sub-agent {run.agent.name!r}, {place}" if run.call_id else place


def call_place(call: Call) -> str:
    arguments = (call.as_asked or call.request).arguments
    cut = arguments if len(arguments) <= 80 else f"{arguments:.80}..."
    printable = "".join(it if it.isprintable() else " " for it in cut)
    return f"tool call {call.id}, {call.tool_name} {printable}"


def _of_run(tree: Tree, run: RunState, event: Payload) -> Action | None:
    def action(place: str, words: str) -> Action:
        return Action(run.id, run, place_in(run, place), words)

    match event:
        case private.ModelStarted():
            found = action(f"model call {event.attempt}", _PURPOSES[event.purpose])
            return found._replace(sent=_sent(tree, run))  # type: ignore[arg-type]
        case private.ContextGathering():
            return action("the start", "asks its context providers")
        case private.OutputRefused():
            return action("the answer", f"on_output refuses it: {event.reason}")
        case public.OutputFinal(output=output):
            text = output if isinstance(output, str) else _as_json(output)
            return action("the answer", f"answers: {text}")._replace(kind="output")
        case private.RunStopping() if run.stop is event:
            words = f"fails with {event.code}: {event.message} {event.detail}".strip()
            found = action("the end", "is canceled" if event.code == "canceled" else words)
            # All of a workflow's exceptions share one code, and the message names the type.
            identity = event.message if event.code == "workflow_failed" else event.code
            return found._replace(identity=identity, is_stop=True)
    return None


def _sent(tree: Tree, run: AgentRunState) -> Sent:
    task = current_task(run)
    request = current_request(run)
    request = replace(request, messages=list(request.messages))  # the window may yet change
    agents = [(it.models, it.limits) for it in (run.agent, *tree.agents)]
    is_bounded = current_attempt(run).is_bounded
    return Sent(
        current_model(run).model,
        request,
        task_key=task.key if task else None,
        has_copies=task is not None or run.program.window.was_compacted,
        limit_settings=(agents, run.request.budgets, is_bounded, task and task.limit),
    )


def _of_call(tree: Tree, run: RunState, call: Call, event: Payload) -> Action | None:
    match event:
        case public.ApprovalRequested():
            expires_s = call.review and call.review.verdict == "ask" and call.review.expires_s
            words = "asks for approval" + (f" within {expires_s:g} s" if expires_s else "")
            words += f": {event.note}" if event.note else ""
        case public.InputRequested():
            words = "asks the user"
        case public.ToolStarted() if call.attempts == 1 and call.tool:
            kind = "sub-agent" if call.tool.child else "write" if call.is_write else "read"
            words = f"runs as a {kind}"
        case private.ToolResult() if call.child is None:  # a child has its own actions
            text = Message("tool", event.content).text
            words = f"{'fails' if event.is_error else 'gives'}: {text}"
        case _:
            return None
    return Action(call.id, run, place_in(run, call_place(call)), words)


def _of_activation(run: RunState, event: WorkflowAdvanced) -> list[Action]:
    state = run.program
    assert isinstance(state, WorkflowState)
    first = len(state.steps) - len(event.asked)
    return [
        *(Action(run.id, run, f"step {it + 1}", f"cancels step {it + 1}") for it in event.canceled),
        *(
            Action(run.id, run, f"step {number + 1}", step_in_words(it), it.identity)
            for number, it in enumerate(event.asked, first)
        ),
    ]


def step_in_words(request: StepRequest) -> str:
    """Of a `flow.step`'s arguments, the journal has only a digest."""
    digest = f"with arguments whose digest is {request.digest:.8}" if request.digest else ""
    return f"asks for {in_words(request)} {request.arguments or digest}".strip()


def _as_json(value: object) -> str:
    """The same whichever way an editor has written its keys and numbers."""
    data = json.loads(json.dumps(value), parse_float=_number)
    return json.dumps(data, ensure_ascii=False, sort_keys=True)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
