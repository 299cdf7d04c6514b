"""`ar run` and `ar resume`: stream a Run's events, and prompt for approvals and answers."""

import asyncio
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ar_cli.actions.prompts import Prompts
from ar_cli.actions.stores import open_runner, require_store
from ar_cli.exits import Exit, as_usage_error, report_error
from ar_cli.input.chat import ChatInput
from ar_cli.input.keyboard import Keyboard
from ar_cli.input.piped import read_stdin
from ar_cli.input.signals import cancel_on_interrupt, run_loop
from ar_cli.input.user import login_name
from ar_cli.output.console import Console
from ar_cli.output.pending import changed_lines, command_line, decision_lines, pending_lines
from ar_cli.output.run_views import View, view_for
from purra import Agent, Event, MemoryRepository, Pending, PurraError, Run, RunSnapshot
from purra.core.journal.private_events import PendingNotified, SetupFailed
from purra.core.values.checks import check_name
from purra.core.values.config import PlanningMode
from purra.core.values.errors import invalid
from purra.core.values.quotas import QUOTA_SPENT
from purra.operations.amounts import event_json
from purra.operations.deciding import check_can_replay, filtered_calls
from purra.operations.following import Follower, own_payload
from purra.operations.labels import read_labels
from purra.operations.loading import as_workflow, load_runner
from purra.operations.lookup import find_run, location_of, root_id, run_ahead_of, undo_target
from purra.operations.sleeps import outage_reason, sleep_reason
from purra.operations.text_input import read_message
from purra.operations.time_texts import delay_text
from purra.operations.workflow_input import decode_input, load_input
from purra.runner import Runner

if TYPE_CHECKING:
    from purra import Workflow

_CHAT_COMMANDS = {
    "y, n": "approve or reject a call, when a terminal asks",
    "Ctrl-C": "cancel the Run that is answering",
}
_ASKS = frozenset({"approval.requested", "input.requested"})
# The events after which a Run may have nothing left to do but sleep.
_MAY_LEAVE_ASLEEP = frozenset(
    {"run.sleeping", *_ASKS}
    | {"tool.completed", "tool.failed", "tool.uncertain", "tool.deferred"}
    | {"workflow.paused", "workflow.advanced"}
)


def run_target(
    console: Console,
    target: str,
    message: str | None,
    *,
    db: str | None,
    as_json: bool,
    planning: PlanningMode,
    session: str | None,
    labels: list[str],
) -> Exit:
    """Send `message` to the Agent that `target` names, or chat with it if there is none.

    For a Workflow, it is the input's JSON. `-` stands for all of stdin.
    """
    if session is not None:
        check_name("--session", session)
    with as_usage_error(console):
        named = read_labels("--label", labels)
    # Loaded before the event loop starts, since importing the module may run a loop of its own.
    runner = load_runner(target)
    if workflow := as_workflow(runner):
        _refuse_agent_options(planning, session)
        return _run_workflow(console, workflow, target, message, db, as_json, named)
    limits = runner._runtime.spec.limits
    if message == "-":
        message = read_message(read_stdin(console, limits.input_bytes), limits.input_bytes)
    if session is not None and db is None and isinstance(runner.repository, MemoryRepository):
        console.note("warning: the session is held in memory, and ends here. Use --db to keep it.")

    async def converse() -> Exit:
        async with open_runner(runner, db, create=True) as stored:
            keyboard = Keyboard(console, limits)
            conversation = _Conversation(
                stored, target, console, keyboard, as_json, planning, session, named
            )
            return await (conversation.chat() if message is None else conversation.send(message))

    return run_loop(converse())


def _refuse_agent_options(planning: PlanningMode, session: str | None) -> None:
    if session is not None:
        raise invalid("--session is for an Agent. A workflow's Run is not part of a conversation.")
    if planning != "auto":
        raise invalid("--planning is for an Agent. A workflow's function chooses its steps.")


def _run_workflow(
    console: Console,
    workflow: "Workflow[Any, Any]",
    target: str,
    text: str | None,
    db: str | None,
    as_json: bool,
    labels: dict[str, str],
) -> Exit:
    if text == "-" or (text is None and not os.isatty(0)):
        most = workflow._runtime.spec.limits.input_bytes
        text = decode_input(read_stdin(console, most), most)
    input = load_input(workflow, text or "")  # before the store is made

    async def start() -> Exit:
        async with open_runner(workflow, db, create=True) as stored:
            budgets = stored._budgets_or_default
            run = await stored.submit(input, budgets=budgets, labels=labels)
            conversation = _Conversation(stored, target, console, Keyboard(console), as_json)
            return await conversation.follow_new(run)

    return run_loop(start())


def resume_run(
    console: Console, target: str, run_id: str, *, db: str | None, as_json: bool
) -> Exit:
    """Resume a stored Run, and follow it until it ends or is left waiting."""
    runner = load_runner(target)
    require_store(runner, db)

    async def resume() -> Exit:
        async with open_runner(runner, db, create=False) as stored:
            conversation = _Conversation(stored, target, console, Keyboard(console), as_json)
            return await conversation.resume(run_id)

    return run_loop(resume())


def _may_leave_asleep(event: Event) -> bool:
    return event.kind in _MAY_LEAVE_ASLEEP or isinstance(own_payload(event), PendingNotified)


async def _ask_all(follower: Follower, prompts: Prompts) -> None:
    while item := next(filter(prompts.can_ask, (await follower.latest()).pending), None):
        await prompts.ask(item)


@dataclass
class _Conversation:
    """Shows Runs to the user, one at a time, and prompts for their approvals and answers."""

    runner: Runner[Any]
    target: str
    console: Console
    keyboard: Keyboard
    as_json: bool
    planning: PlanningMode = "auto"
    session: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    shown_seq: int = 0  # the last event shown
    resumed_seq: int = 0  # the last event that was stored before `ar resume` started
    described: list[Pending] = field(default_factory=list)  # while the Run was asleep
    has_slept: bool = False
    explained: str | None = None  # the last reason for a sleep that was given in full

    @property
    def is_workflow(self) -> bool:
        return as_workflow(self.runner) is not None

    async def chat(self) -> Exit:
        self.session = self.session or f"chat-{uuid.uuid4().hex}"
        if self.keyboard.is_terminal:
            name = self.runner.name
            self.console.note(f"Chatting with {name}. /exit or Ctrl-D leaves. /help says more.")
        worst = Exit.OK
        chat = ChatInput(self.keyboard.read_line, "> ", self.console, _CHAT_COMMANDS)
        while (line := await chat.next_message()) is not None:
            try:
                code = await self.send(line)
            except PurraError as error:
                code = report_error(self.console, error)
            if code is Exit.INTERRUPTED and self.keyboard.is_terminal:
                continue
            if code in (Exit.INTERRUPTED, Exit.WAITING):  # a waiting Run blocks its session
                return code
            worst = max(worst, code)
        return worst

    async def send(self, message: str) -> Exit:
        assert isinstance(self.runner, Agent)
        budgets = self.runner._budgets_or_default
        run = await self.runner.submit(
            message,
            budgets=budgets,
            session=self.session,
            planning_mode=self.planning,
            labels=self.labels,
        )
        return await self.follow_new(run)

    async def follow_new(self, run: Run[Any]) -> Exit:
        """Follow a Run that was submitted here, and cancel it at Ctrl-C."""
        view = view_for(self.console, as_json=self.as_json, is_workflow=self.is_workflow)
        self.shown_seq, self.described, self.explained, self.has_slept = 0, [], None, False
        with cancel_on_interrupt():
            try:
                return await self._follow(run, view)
            except asyncio.CancelledError:
                self.console.note("")
                self.console.note("Canceling. Ctrl-C again quits at once.")
                await run.cancel(by=login_name())
                async for event in run.events(after=self.shown_seq):
                    view.show(event_json(event))
                return Exit.INTERRUPTED
            except OSError:  # stdout is closed, so nobody can read the answer
                await run.cancel(by=login_name())
                await run.wait()
                raise

    async def resume(self, prefix: str) -> Exit:
        repository = self.runner.repository
        found = await find_run(repository, prefix)
        run_id = root_id(found)
        if run_id != found.id:
            self.console.note(f"Run {found.id} is a child. Resuming its root, {run_id}.")
        head = await repository.head(run_id)
        self.resumed_seq = head.seq
        if self.is_workflow:
            try:
                await check_can_replay(self.runner, run_id)
            except PurraError as error:
                return self._explain_change(run_id, error)
        run = await self.runner.resume(run_id)
        if undone := await undo_target(run):
            self.console.note(
                f"Run {run_id} is an undo of Run {undone}: each call is a tool's undo."
            )
        if ahead := await run_ahead_of(run):
            self.console.note(f"Run {run_id} is queued: Run {ahead} has its session.")
        elif (snapshot := await run.snapshot()).wake_at:
            self.explained = await sleep_reason(run)
            self.console.note(f"Run {run_id} is {delay_text(snapshot, self.explained)}")
        elif head.lease_left_s:
            self.console.note(f"Run {run_id} has an owner. Following, to take over if it has died.")
        is_workflow = self.is_workflow and not undone
        view = view_for(self.console, as_json=self.as_json, is_workflow=is_workflow)
        with cancel_on_interrupt():
            try:
                return await self._follow(run, view)
            except asyncio.CancelledError:
                self.console.note("")
                self.console.note("Leaving the Run resumable. Ctrl-C again quits at once.")
                await self.runner.aclose()
                return Exit.INTERRUPTED

    async def _follow(self, run: Run[Any], view: View) -> Exit:
        """Show events until the Run ends, or waits for something that cannot be decided here."""
        prompts = Prompts(run, self.console, self.keyboard, self.is_workflow)
        while True:
            try:
                snapshot = await self._show_events(run, view, prompts)
            except PurraError as error:
                return self._explain_change(run.id, error)
            if snapshot.ended:
                return Exit.OK if snapshot.status == "completed" else Exit.FAILED
            # One at a time, since a decision or an expiry may settle other items too.
            if item := next(filter(prompts.can_ask, snapshot.pending), None):
                await prompts.ask(item)
                continue
            self.console.note_lines(
                self._how_to_continue(run, snapshot.pending, await filtered_calls(run))
            )
            return Exit.WAITING

    async def _show_events(self, run: Run[Any], view: View, prompts: Prompts) -> RunSnapshot[Any]:
        """Show events until the Run ends or waits, and return its state at that point."""
        follower = Follower(run, linger_s=math.inf)
        if self.resumed_seq > self.shown_seq:
            await self._ask_if_asleep(run, follower, prompts)
        async with aclosing(follower.events(self.shown_seq, private=True)) as events:
            async for event in events:
                self.shown_seq = event.seq
                self.has_slept |= event.kind == "run.sleeping"
                if event.seq <= self.resumed_seq:
                    if event.visibility == "public":
                        view.replay(event_json(event), last=event.seq == self.resumed_seq)
                    await self._explain_failure(follower, event)
                    if self.is_workflow and event.seq == self.resumed_seq:
                        await _ask_all(follower, prompts)
                    continue
                if event.visibility == "public":
                    view.show(event_json(event))
                await self._explain_failure(follower, event)
                await self._explain_sleep(run, event)
                if self.is_workflow and event.kind in _ASKS:  # its other steps may run for long
                    await _ask_all(follower, prompts)
                if self.has_slept and _may_leave_asleep(event):
                    await self._ask_if_asleep(run, follower, prompts)
        return follower.snapshot

    async def _explain_failure(self, follower: Follower, event: Event) -> None:
        """Print the text of a workflow's exception, which the public event leaves out."""
        if self.is_workflow and event.kind == "run.failed":
            error = (await follower.latest()).error
            if error and (cause := error.message.removeprefix(event.payload.message).strip()):
                self.console.note(f"  Cause: {cause}")

    def _explain_change(self, run_id: str, error: PurraError) -> Exit:
        """Report `workflow_changed` with the ways to continue, and raise any other error."""
        if error.code != "workflow_changed":
            raise error
        self.console.error(error.code, error.message)
        if not isinstance(self.runner.repository, MemoryRepository):
            self.console.note_lines(
                changed_lines(run_id, location_of(self.runner.repository), self.target)
            )
        return Exit.FAILED

    async def _explain_sleep(self, run: Run[Any], event: Event) -> None:
        """Print the cause, since the event's code is the same for an outage and a wrong URL."""
        if event.kind == "run.sleeping" and event.payload.call_id is None:
            reason, until = await outage_reason(run), "its patience runs out"
            if reason and reason.startswith(QUOTA_SPENT):
                until = "the quota has room"
        elif isinstance(own_payload(event), SetupFailed):
            reason, until = (await run.snapshot()).blocked, "the hook returns"
        else:
            return
        if reason and reason != self.explained:
            self.explained = reason
            self.console.note(f"warning: {reason}")
            self.console.note(f"The Run tries again until {until}. Ctrl-C stops it.")

    async def _ask_if_asleep(self, run: Run[Any], follower: Follower, prompts: Prompts) -> None:
        """While one part of a Run sleeps it is not `waiting`, though another may need a person."""
        while (snapshot := await follower.latest()).wake_at:
            if not (item := next(filter(prompts.can_ask, snapshot.pending), None)):
                break
            await prompts.ask(item)
        if snapshot.wake_at and not isinstance(self.runner.repository, MemoryRepository):
            fresh = [item for item in snapshot.pending if item not in self.described]
            self.described += fresh
            self.console.note_lines(
                self._describe(fresh, await filtered_calls(run) if fresh else set())
            )

    def _how_to_continue(
        self, run: Run[Any], pending: list[Pending], filtered: set[str]
    ) -> Iterator[str]:
        if isinstance(self.runner.repository, MemoryRepository):
            for item in pending:
                yield from pending_lines(item)
            yield "It is held in memory, so it ends here. Use --db to keep Runs."
            return
        yield from self._describe(pending, filtered)
        yield "Then, unless a worker is running:"
        db = location_of(self.runner.repository)
        yield f"  {command_line('resume', [self.target, run.id], db)}"

    def _describe(self, pending: list[Pending], filtered: set[str]) -> Iterator[str]:
        db = location_of(self.runner.repository)
        for item in pending:
            yield from pending_lines(item)
            yield from decision_lines(item, db, self.target, filtered)
