"""What a gateway needs of the parser of its API's replies."""

from collections.abc import Sequence
from typing import Protocol

from purra.core.values.model import ReplyPart


class ReplyParser(Protocol):
    """Parses one reply's events. It does no I/O, and raises `ErrorInStream` for an error event."""

    @property
    def ended(self) -> bool:
        """The end marker has arrived, so no more events will."""

    @property
    def complete(self) -> bool:
        """The model has finished, though its usage may still be on the way."""

    @property
    def has_output(self) -> bool:
        """The model has generated something, though perhaps nothing that `feed` has returned."""

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        """Parse one event, and return its deltas."""

    def finish(self) -> Sequence[ReplyPart]:
        """Return the tool calls and the `Finish` of a complete reply."""
