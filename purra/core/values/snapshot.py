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
"""The state of a Run. The last three are final.

A "waiting" Run needs a decision from you, such as an approval. A Run that is asleep, queued or
scheduled is still "running".
"""
ENDED = frozenset({"completed", "failed", "canceled"})


@dataclass(frozen=True, slots=True)
class Happened:
    """Says that an uncertain write did take effect. The model is given `result`.

    Pass it to `Run.reconcile`, or return it from a tool's `reconcile` function.
    """

    result: Any


@dataclass(frozen=True, slots=True)
class NotHappened:
    """Says that an uncertain write did not take effect and never will, so it may run again.

    Pass it to `Run.reconcile`, or return it from a tool's `reconcile` function.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class RunResult(Generic[Output]):
    """The result of a completed Run.

    `output` is the answer: text, or a value of the Agent's `output_type`. `messages` holds the
    Run's input and all that it added to the conversation.
    """

    output: Output
    messages: list[Message]
    usage: RunUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSnapshot(Generic[Output]):
    """The state of a Run as of its event number `last_seq`.

    - `final_output` is the answer of a completed Run, and `error` the cause of a failed one.
    - `pending` lists the decisions that the Run is waiting for.
    - `wake_at` is when a sleeping or scheduled Run is due.
    - `blocked` says why the Run is stuck, such as that a worker's code does not match it.
    - `origin` is the id of the Run that this one retries, undoes, or was forked from.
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
        """Whether the Run has completed, failed or been canceled."""
        return self.status in ENDED


class RunInfo(Struct, frozen=True, kw_only=True):
    """A summary of one Run, as `repository.list_runs` returns it.

    `agent` is the name of its Agent or Workflow. `usage` is as of when the Run last waited or
    ended. `queued` says that it is waiting behind another Run of its session. `wake_at` and
    `blocked` are as in `RunSnapshot`.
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

    def __hash__(self) -> int:  # the generated one would fail on `labels`
        return hash((self.run_id, self.last_seq))


class SessionMessage(Struct, frozen=True):
    """A user's message or a Run's answer, as `Session.messages` returns it.

    The `content` of a typed answer is its JSON text.
    """

    run_id: str
    role: Literal["user", "assistant"]
    content: Content
    at: datetime


class Undone(Struct, frozen=True):
    """The output of an undo: the call ids of the writes, latest first.

    `undone` lists those that were rolled back, and `kept` those that were not, such as the calls of
    a tool that has no `undo` function.
    """

    undone: list[str]
    kept: list[str]


class Stranded(Struct, frozen=True):
    """An unfinished Run that the current code cannot continue. `reason` says why."""

    run_id: str
    reason: str
