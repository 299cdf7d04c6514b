"""The values that describe a Run to the host, and the host's answers about an uncertain write."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal

from msgspec import Struct

from purra.core.values.budgets import RunUsage
from purra.core.values.errors import RunFailed
from purra.core.values.messages import Content, Message
from purra.core.values.pending import Pending
from purra.core.values.typevars import Output

Status = Literal["running", "waiting", "completed", "failed", "canceled"]
ENDED = frozenset({"completed", "failed", "canceled"})


@dataclass(frozen=True, slots=True)
class Happened:
    """An uncertain write did take effect. The model is given `result`."""

    result: Any


@dataclass(frozen=True, slots=True)
class NotHappened:
    """An uncertain write did not take effect, and never will, so it may run again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult(Generic[Output]):
    """A completed Run. `messages` are its input and all that it added to the conversation."""

    output: Output
    messages: list[Message]
    usage: RunUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSnapshot(Generic[Output]):
    """A Run as of its event number `last_seq`.

    `wake_at` is set while it sleeps. `blocked` says why a worker passed it over, until somebody
    drives it. `origin` is the id of the Run that this one retries, undoes, or was forked from.
    """

    run_id: str
    status: Status
    final_output: Output | None
    error: RunFailed | None
    usage: RunUsage
    pending: list[Pending]
    last_seq: int
    session: str | None
    scope: Any = field(repr=False)
    wake_at: datetime | None = None
    blocked: str | None = None
    origin: str | None = None
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class RunInfo(Struct, frozen=True, kw_only=True):
    """One line of a listing of Runs.

    `usage` is as of when it last waited or ended. It is `queued` behind another Run of its session.
    """

    run_id: str
    agent: str
    session: str | None
    status: Status
    created_at: datetime
    updated_at: datetime
    last_seq: int
    wake_at: datetime | None = None
    blocked: str | None = None
    labels: dict[str, str] = {}
    error_code: str | None = None
    usage: RunUsage | None = None
    queued: bool = False
    priority: int = 0


class SessionMessage(Struct, frozen=True):
    """A user's message, or the answer of a Run. A typed answer is given as its JSON text."""

    run_id: str
    role: Literal["user", "assistant"]
    content: Content
    at: datetime


class Undone(Struct, frozen=True):
    """The output of an undo: the call ids of its target's writes, latest first.

    Those that were `kept` have no `undo`.
    """

    undone: list[str]
    kept: list[str]


class Stranded(Struct, frozen=True):
    """A Run that has not ended, and that an Agent could not drive. `reason` has the remedy."""

    run_id: str
    reason: str
