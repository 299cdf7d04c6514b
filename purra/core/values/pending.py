"""What a waiting Run needs from the host."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

PendingKind = Literal["approval", "uncertain", "input", "external"]


class Pending(Struct, frozen=True, kw_only=True, eq=False):
    """Something that a Run needs from the host: an approval, an answer, a result or an outcome.

    `run_id`, `agent`, `session` and `labels` are the root Run's, even for a sub-agent's call.
    `note` is from the review that asked for an approval.
    """

    run_id: str
    kind: PendingKind
    """What the Run is waiting for, and so which method of `Run` to call.

    An "approval" needs `approve` or `reject`, an "input" needs `answer`, an "external" result needs
    `resolve`, and an "uncertain" write needs `reconcile`.
    """
    call_id: str
    tool: str
    arguments: dict[str, Any]
    since: datetime | None = None
    expires_at: datetime | None = None
    """When the wait times out, or None if it never does."""
    note: str = ""
    agent: str | None = None
    session: str | None = None
    labels: dict[str, str] = {}

    def __eq__(self, other: object) -> bool:
        """Only what is asked counts, since an item that release 0.1 stored has nothing else."""
        asked = "run_id", "kind", "call_id", "tool", "arguments"
        return isinstance(other, Pending) and all(
            getattr(self, name) == getattr(other, name) for name in asked
        )

    def __ne__(self, other: object) -> bool:
        return not self == other
