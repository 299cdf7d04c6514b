"""Keeps each `provider_state` from every model but the one that made it.

Wherever several models may meet, which is in a session's history and under a `Fallback`, a state is
wrapped with its owner's name. One with no wrapper belongs to the Agent's first model.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message

_OWNER, _STATE, _NOTE = "purra.model", "state", "note"


def wrap(state: Any, agent: AgentSpec, index: int) -> Any:
    """A state that the Agent's model at this index has made."""
    return None if state is None else {_OWNER: name(agent, index), _STATE: state}


def with_note(message: Message, note: Any) -> Message:
    """A reply from `with_owners`, with data of our own beside its state. No model is sent that."""
    wrapper = message.provider_state or {_OWNER: "", _STATE: None}
    return replace(message, provider_state={**wrapper, _NOTE: note})


def note_of(message: Message) -> Any:
    return None if _owner(message) is None else message.provider_state.get(_NOTE)


def with_owners(messages: Iterable[Message], agent: AgentSpec) -> list[Message]:
    """The messages of this Agent's Run, fit to be read by any other."""
    return [
        replace(it, provider_state=wrap(it.provider_state, agent, 0))
        if _has_state(it) and _owner(it) is None
        else it
        for it in messages
    ]


def for_model(messages: Iterable[Message], agent: AgentSpec, index: int) -> list[Message]:
    """The messages as that model is sent them: with its own states, and no others."""
    its_name = name(agent, index)

    def own(message: Message) -> Message:
        if (owner := _owner(message)) is None:
            return replace(message, provider_state=None) if index else message
        state = message.provider_state.get(_STATE) if owner == its_name else None
        return replace(message, provider_state=state)

    return [own(it) if _has_state(it) else it for it in messages]


def for_agent(messages: Iterable[Message], agent: AgentSpec) -> list[Message]:
    """As a Run keeps them. With only one model, they are made ready once, not for each request."""
    return list(messages) if agent.fallbacks else for_model(messages, agent, 0)


def name(agent: AgentSpec, index: int) -> str:
    """Two gateways to one model may use two accounts, which cannot read each other's states."""
    model = agent.model_at(index).model
    earlier = sum(agent.model_at(it).model == model for it in range(index))
    return f"{model} #{earlier + 1}" if earlier else model


def _has_state(message: Message) -> bool:
    """The state of any other role is ours, such as the list of writes in a summary."""
    return message.provider_state is not None and message.role == "assistant"


def _owner(message: Message) -> object:
    state = message.provider_state
    return state.get(_OWNER) if isinstance(state, dict) else None
