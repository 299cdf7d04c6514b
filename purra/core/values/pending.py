"""What a waiting Run needs from the host."""

from typing import Any, Literal

from msgspec import Struct


class Pending(Struct, frozen=True, kw_only=True):
    """Something that a Run needs from the host: an approval, an answer or a write's outcome."""

    run_id: str
    kind: Literal["approval", "uncertain", "input"]
    call_id: str
    tool: str
    arguments: dict[str, Any]
