"""For a live replay: the calls that the recorded Run made, and what each was given."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal import workflow_events as workflow
from purra.core.journal.public_events import Payload
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.recording import Recording
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.workflow.state import WorkflowState
from purra.core.values import config, jsontext, prompts
from purra.testing.playback.actions import Action, actions_in, step_in_words


class Request(NamedTuple):
    """A tool call, or a workflow's step. Its twin in the other Run has the same `identity`."""

    id: str
    identity: object
    words: str
    # A sub-agent's task is in a model's own words, so failing a twin, any call to it will do.
    sub_agent: str | None = None
    # A step's place in the code, by which a retry knows one that it has taken back.
    site: int = 0


def request_of_call(run: RunState, call: private.CheckedCall) -> Request:
    is_child = any(it.name == call.tool and it.child for it in run.agent.tools)
    identity = call.tool, config.digest(jsontext.decode(call.arguments))
    words = f"calls {call.tool} {call.arguments}"
    return Request(call.call_id, identity, words, call.tool if is_child else None)


def request_of_step(step_id: str, step: workflow.StepRequest) -> Request:
    sub_agent = step.name if step.method == "run" else None
    return Request(step_id, step.identity, step_in_words(step), sub_agent, step.site)


class Script:
    def __init__(self, recording: Recording) -> None:
        self.tree = Tree(recording.run_id)
        self.call_actions: list[Action] = []
        self.ending: Action | None = None
        # By the id of each call or step. The outcomes are in the order in which they came.
        self.outcomes: dict[str, list[Payload]] = {}
        self.decisions = defaultdict[str, list[Payload]](list)
        # By the id of each Run. A message has the number of replies after which it was read.
        self.unmade = defaultdict[str, list[Request]](list)
        self.material: dict[str, Payload] = {}
        self.messages = defaultdict[str, deque[tuple[int, private.MessageStored]]](deque)
        self._replies = Counter[str]()
        fold(self.tree, recording.segments[:1])
        fold(self.tree, recording.segments[1:], self._apply)

    def take_twin(self, run_id: str, request: Request) -> Request | None:
        unmade = self.unmade[run_id]
        same = (it for it in unmade if it.identity == request.identity)
        alike = (it for it in unmade if it.sub_agent and it.sub_agent == request.sub_agent)
        if twin := next(same, None) or next(alike, None):
            unmade.remove(twin)
        return twin

    def _apply(self, tree: Tree, stored: Payload) -> None:
        apply(tree, stored)
        run, event = tree.unwrap(stored)
        if isinstance(event, private.ToolResult) and event.content in prompts.STOPPED_RESULTS:
            return
        self._note(tree, run, event)
        for action in () if type(event) is private.ModelStarted else actions_in(tree, run, event):
            if action.subject in tree.calls:
                self.call_actions.append(action)
            elif action.subject == tree.id and (action.is_stop or action.kind == "output"):
                self.ending = action

    def _note(self, tree: Tree, run: RunState, event: Payload) -> None:
        match event:
            case private.ModelCompleted():
                self._replies[run.id] += 1
                calls = (it for it in event.calls if not it.fault)
                self.unmade[run.id] += (request_of_call(run, it) for it in calls)
            case workflow.WorkflowAdvanced() if event.asked:
                assert isinstance(run.program, WorkflowState)
                steps = filter(None, run.program.steps[-len(event.asked) :])
                self.unmade[run.id] += (request_of_step(it.id, it.request) for it in steps)
            case private.ToolResult() if _is_from_outside(tree.calls[event.call_id]):
                self.outcomes[event.call_id] = [event]
            case public.ToolCompleted() | public.ToolFailed() if event.call_id in self.outcomes:
                self.outcomes[event.call_id].append(event)
            case workflow.StepResult() if event.code != "stopped":
                self.outcomes[event.step_id] = [event]
            case public.ApprovalAmended() | public.ApprovalResolved() | public.ApprovalExpired():
                self.decisions[event.call_id].append(event)
            case private.ContextGathered():
                self.material[run.id] = event
            case private.MessageRead():
                known = self.messages[run.id]
                known += ((self._replies[run.id], it) for it in run.received[len(known) :])


def _is_from_outside(call: Call) -> bool:
    """Whether its result is, and so not the engine's own refusal."""
    return bool(call.attempts or (call.tool and call.tool.policy == "input" and call.has_succeeded))
