"""What a tool returns when its result is not to be given yet."""

from typing import Any

from msgspec import Struct

from purra.core.values.checks import check_wait


class Later(Struct, frozen=True):
    """A tool returns this when its result will come from outside, such as from a webhook.

    The Run waits until you call `Run.resolve`. If `timeout_s` passes first, a read fails, and a
    write becomes uncertain. See `docs/waiting.md`.
    """

    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.timeout_s is not None:
            check_wait("Later.timeout_s", self.timeout_s)


class Sleep(Struct, frozen=True):
    """A tool returns this to make the Run sleep. The timer survives restarts.

    The model gets `result` after `seconds`, or sooner if `Run.steer` sends a message.
    """

    seconds: float
    result: Any = None

    def __post_init__(self) -> None:
        check_wait("Sleep.seconds", self.seconds, zero=True)
