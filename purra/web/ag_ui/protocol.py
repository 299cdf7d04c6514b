"""The protocol's types, as far as they are used here. Their other fields are ignored."""

from typing import Any, Literal

from msgspec import Struct

from purra.web.requests import SessionName

VERSION = "1.0"

# An event, or a part of one. An absent field must be left out, since the client refuses a null.
Json = dict[str, Any]


class ThreadMessage(Struct, frozen=True, rename="camel", omit_defaults=True):
    """An AG-UI message. Only new ones from the user, at the end of the list, are taken."""

    id: str
    role: str
    content: Any = None
    tool_calls: Any = None
    tool_call_id: str | None = None


class ResumeEntry(Struct, frozen=True, rename="camel"):
    """The answer to an interrupt. Its `responseSchema` describes the `payload`."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunAgentInput(Struct, frozen=True, rename="camel"):
    """An AG-UI request. With `{"cancel": true}` as its `forwardedProps`, it stops the Run."""

    thread_id: SessionName
    run_id: str
    messages: list[ThreadMessage]
    resume: list[ResumeEntry] | None = None
    forwarded_props: Any = None

    @property
    def is_cancel(self) -> bool:
        return isinstance(self.forwarded_props, dict) and self.forwarded_props.get("cancel") is True


def event(kind: str, **fields: object) -> Json:
    return {"type": kind, **present(**fields)}


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
