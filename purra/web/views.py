"""What leaves the service. Each field is named here, so nothing private can come along unseen."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from purra.core.journal.events import Event
from purra.core.journal.public_events import Payload, RunFailed, RunStarted, RunWaiting
from purra.core.machine import views
from purra.core.machine.state import Tree
from purra.core.values.budgets import RunUsage
from purra.core.values.messages import parts_of
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo, SessionMessage, Status
from purra.operations import amounts
from purra.operations.listing import part_text
from purra.web.access import Access
from purra.web.errors import Problem, describe_ending


class Accepted(Struct, frozen=True):
    """The Run that has the message."""

    run_id: str


class Snapshot(Struct, frozen=True, kw_only=True):
    """A Run as of its event number `last_seq`. `blocked` is the code of what holds it up."""

    run_id: str
    status: Status
    session: str | None
    labels: dict[str, str]
    final_output: Any
    error: Problem | None
    pending: list[Pending]
    usage: RunUsage
    last_seq: int
    wake_at: datetime | None
    blocked: str | None
    origin: str | None


class ListedRun(Struct, frozen=True, kw_only=True):
    """A line of the list. `usage` is as of when the Run last waited or ended."""

    run_id: str
    status: Status
    session: str | None
    labels: dict[str, str]
    created_at: datetime
    updated_at: datetime
    error_code: str | None
    usage: RunUsage | None
    queued: bool
    wake_at: datetime | None
    blocked: str | None


class RunPage(Struct, frozen=True):
    """Newest first. Pass `next` as `after` for the next page; it is null on the last."""

    runs: list[ListedRun]
    next: str | None


class PendingPage(Struct, frozen=True):
    """Oldest Run first. Pass `next` as `after` for the next page; it is null on the last."""

    pending: list[Pending]
    next: str | None


class ChatMessage(Struct, frozen=True):
    """A user's message, or the answer of a Run."""

    run_id: str
    role: Literal["user", "assistant"]
    content: str
    at: datetime


class History(Struct, frozen=True):
    """A session's messages, in order."""

    messages: list[ChatMessage]


def snapshot(access: Access, tree: Tree) -> Snapshot:
    whole, ending = views.snapshot(tree, tree.root, None), tree.root.ending
    return Snapshot(
        run_id=whole.run_id,
        status=whole.status,
        session=access.own_session(whole.session),
        labels=whole.labels,
        final_output=None if tree.root.agent.presentation == "none" else whole.final_output,
        error=describe_ending(ending) if isinstance(ending, RunFailed) else None,
        pending=[pending(access, item) for item in whole.pending],
        usage=whole.usage,
        last_seq=whole.last_seq,
        wake_at=whole.wake_at,
        blocked=blocked_code(whole.blocked),
        origin=whole.origin,
    )


def listed(access: Access, info: RunInfo) -> ListedRun:
    return ListedRun(
        run_id=info.run_id,
        status=info.status,
        session=access.own_session(info.session),
        labels=info.labels,
        created_at=info.created_at,
        updated_at=info.updated_at,
        error_code=info.error_code,
        usage=info.usage,
        queued=info.queued,
        wake_at=info.wake_at,
        blocked=blocked_code(info.blocked),
    )


def pending(access: Access, item: Pending) -> Pending:
    return replace(item, session=access.own_session(item.session))


def message(said: SessionMessage) -> ChatMessage:
    text = "\n".join(map(part_text, parts_of(said.content)))
    return ChatMessage(said.run_id, said.role, text, said.at)


def event_json(access: Access, event: Event) -> str:
    """A public event, in which a session has the caller's name for it, and a failure no detail."""
    payload: Payload = event.payload
    match payload:
        case RunStarted():
            payload = replace(payload, session=access.own_session(payload.session))
        case RunWaiting():
            payload = replace(payload, pending=[pending(access, it) for it in payload.pending])
        case RunFailed():
            item = payload.pending and pending(access, payload.pending)
            payload = replace(payload, message=describe_ending(payload).message, pending=item)
        case _:
            return amounts.event_json(event)
    return amounts.event_json(replace(event, payload=payload))


def blocked_code(blocked: str | None) -> str | None:
    """The rest of the reason describes the Agent's settings."""
    return blocked and blocked.partition(":")[0]
