"""Reads the state that a gateway left in an earlier reply."""

from contextlib import suppress
from typing import TypeVar

import msgspec

from purra.core.values.messages import Message

State = TypeVar("State")


def own_state(message: Message, tag: str, kind: type[State]) -> State | None:
    """None if the message's state has another gateway's tag, or is malformed."""
    state = message.provider_state
    if isinstance(state, dict) and state.get("gateway") == tag:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(state, kind)
    return None
