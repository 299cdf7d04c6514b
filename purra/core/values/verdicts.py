"""What a review may say about a tool call."""

from msgspec import Struct

from purra.core.values.checks import check_type, check_wait


class Allow(Struct, frozen=True):
    """A review's verdict that lets a tool call run, even if its policy is "confirm"."""


class Ask(Struct, frozen=True):
    """A review's verdict that makes a tool call wait for a person's approval.

    The `note` is shown with the request. If nobody approves within `expires_s`, the call is
    rejected.
    """

    note: str = ""
    expires_s: float | None = None

    def __post_init__(self) -> None:
        check_type("Ask.note", self.note, str, "a string")
        if self.expires_s is not None:
            check_wait("Ask.expires_s", self.expires_s)


class Deny(Struct, frozen=True):
    """A review's verdict that blocks a tool call. The model is told the `reason`."""

    reason: str

    def __post_init__(self) -> None:
        check_type("Deny.reason", self.reason, str, "a string")


Verdict = Allow | Ask | Deny
