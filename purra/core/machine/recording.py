"""Works out, from a tree's journal, each request that its models were sent."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import cast

from msgspec import Struct

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Segment, unpack
from purra.core.machine.agent_loop import requests
from purra.core.machine.agent_loop.host_activities import current_task
from purra.core.machine.agent_loop.model_calls import current_attempt
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import History, Tree
from purra.core.values import prompts
from purra.core.values.messages import Message
from purra.core.values.model import ModelRequest


class Recording(Struct, frozen=True):
    """A root's journal, and all else that its requests were made of.

    `histories` has the session's earlier messages, by the digest of each `HistoryMark`. Those for
    the calls that come before any mark are under "".
    """

    run_id: str
    segments: list[Segment]
    histories: dict[str, list[Message]]


class SentRequest(Struct, frozen=True):
    """One model call of the root or of a descendant. `at` is when it was announced."""

    run_id: str
    attempt: int
    at: datetime
    model: str
    request: ModelRequest


def history_marks(run_id: str, journal: Sequence[Segment]) -> list[private.HistoryMark | None]:
    """The mark of each history that the root's calls had, in order.

    The first is None if that was empty, if an older version made the call, or if there was no call.
    """
    events = (event for it in journal for event in unpack(run_id, it).events)
    first, *later = [it.history for it in events if type(it) is private.ModelStarted] or [None]
    return [first, *filter(None, later)]


def history_at_start(recording: Recording) -> list[Message]:
    mark = history_marks(recording.run_id, recording.segments)[0]
    return recording.histories.get(mark.digest if mark else "", [])


def requests_of(recording: Recording) -> list[SentRequest]:
    """In the order of their announcement. Those that a retry has inherited are its origin's."""
    sent: dict[int, SentRequest] = {}
    for digest, messages in (recording.histories or {"": []}).items():
        collector, history = _Collector(digest), History(messages, replace_copy=True)
        fold(Tree(recording.run_id, history), recording.segments, collector.apply)
        sent |= collector.sent
    return [sent[attempt] for attempt in sorted(sent)]


def current_request(run: AgentRunState) -> ModelRequest:
    """The request for the model call that has just been announced."""
    if task := current_task(run):
        messages = task.messages or (Message("user", prompts.NOT_RECORDED),)
        prompt = requests.Prompt(messages, task.output_schema)
    else:
        prompt = requests.next_prompt(run)
    return requests.build(run, current_attempt(run), prompt)


class _Collector:
    """Builds the request for each call of a child, and for the root's that had this history."""

    def __init__(self, digest: str) -> None:
        self.sent: dict[int, SentRequest] = {}
        self._digest = digest
        self._conversations: dict[str, list[Message]] = {}

    def apply(self, tree: Tree, stored: Payload) -> None:
        apply(tree, stored)
        event = private.own_event(stored)
        match event:
            case private.ModelStarted():
                run = cast(AgentRunState, tree.unwrap(stored)[0])
                if run is not tree.root or run.program.history_digest == self._digest:
                    self._add(tree, run, event)
            case (
                private.ModelDeferred() | private.QuotaRefused() | private.ModelFailed(unsent=True)
            ):
                self.sent.pop(event.attempt, None)

    def _add(self, tree: Tree, run: AgentRunState, event: private.ModelStarted) -> None:
        request = current_request(run)
        request = replace(request, messages=self._keep(run.id, list(request.messages)))
        at, model = datetime.fromtimestamp(tree.now, UTC), current_model(run).model
        self.sent[event.attempt] = SentRequest(run.id, event.attempt, at, model, request)

    def _keep(self, run_id: str, messages: list[Message]) -> Sequence[Message]:
        """Requests that only add to the one before share a list, or memory would be quadratic."""
        shared = self._conversations.setdefault(run_id, [])
        if messages[: len(shared)] != shared:
            shared = self._conversations[run_id] = []
        shared += messages[len(shared) :]
        return requests.Conversation((), shared)
