"""Finds what keeps one configuration from driving another's Runs, and says it in a line."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from purra.core.values import jsontext
from purra.core.values.config import AgentSpec, guards, requirements

_ABSENT = object()
_LONGEST_VALUE = 60


def first_difference(stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]) -> str | None:
    """What `offered` lacks of the `requirements` of `stored`, worded to follow "The Run has".

    `offered` must have its schemas in the `schema_version` of `stored`.
    """
    for old, new in _pairs(stored, offered):
        fields = requirements(new)
        for field, value in requirements(old).items():
            if fields.get(field) != value:
                return _worded(field, value, fields.get(field, _ABSENT), old, stored)
    return None


def bar_to_adoption(stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]) -> str | None:
    """As `first_difference`, for the things that not even an adoption can change."""
    was, now = stored[0], offered[0]
    if was.name != now.name:
        return _worded("agent name", was.name, now.name, was, stored)
    if was.is_workflow != now.is_workflow:
        kinds = "an Agent", "a Workflow"
        return f"{kinds[was.is_workflow]} named {was.name!r}, and this is {kinds[now.is_workflow]}"
    if was.presentation != now.presentation:
        return _worded("response_presentation", was.presentation, now.presentation, was, stored)
    for old, new in _pairs(stored, offered):
        if old.plans and not new.plans:  # the Run may be in the middle of a plan
            return _worded("planner", True, False, old, stored)
    return None


def missing_guard(stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]) -> str | None:
    """As `first_difference`, for a hook that is gone, or the review of a tool that is not."""
    for old, new in _pairs(stored, offered):
        names, present = {tool.name for tool in new.tools}, guards(new)
        for guard in guards(replace(old, tools=tuple(it for it in old.tools if it.name in names))):
            if guard not in present:
                return _worded(guard, True, _ABSENT, old, stored)
    return None


def with_guards_of(
    stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]
) -> tuple[AgentSpec, ...]:
    """`stored`, with today's hooks and reviews."""
    updated = {}
    for old, new in _pairs(stored, offered):
        reviewed = {tool.name for tool in new.tools if tool.has_review}
        tools = [replace(it, has_review=it.name in reviewed) for it in old.tools]
        updated[id(old)] = replace(old, tools=tuple(tools), hooks=new.hooks)
    return tuple(updated.get(id(agent), agent) for agent in stored)


def with_defaults_of(
    stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]
) -> tuple[AgentSpec, ...]:
    """`stored`, with today's value for each default that it has recorded outside its schemas."""
    updated = {}
    for old, new in _pairs(stored, offered):
        now = {tool.name: tool.defaults for tool in new.tools}
        tools = [replace(it, defaults=now.get(it.name)) if it.defaults else it for it in old.tools]
        updated[id(old)] = replace(old, tools=tuple(tools))
    return tuple(updated.get(id(agent), agent) for agent in stored)


def with_prices_of(
    stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]
) -> tuple[AgentSpec, ...]:
    """`stored`, with today's price for each of its models that has one."""
    updated = {}
    for old, new in _pairs(stored, offered):
        models = list(old.models)
        for index, (was, now) in enumerate(zip(old.models, new.models, strict=False)):
            if now.price is not None and now.price != was.price:
                models[index] = dataclasses.replace(
                    was, price=now.price, provider=now.provider, server=now.server
                )
        updated[id(old)] = old.with_models(models)
    return tuple(updated.get(id(agent), agent) for agent in stored)


def _pairs(
    stored: Sequence[AgentSpec], offered: Sequence[AgentSpec]
) -> Iterator[tuple[AgentSpec, AgentSpec]]:
    """The two root Agents, and then each pair of sub-agents that the same tool leads to."""
    pairs = [(0, 0)]
    for old, new in pairs:
        yield stored[old], offered[new]
        links = {tool.name: tool.child.agent for tool in offered[new].tools if tool.child}
        for tool in stored[old].tools:
            is_in_both = tool.child and tool.name in links
            if tool.child and is_in_both and (tool.child.agent, links[tool.name]) not in pairs:
                pairs.append((tool.child.agent, links[tool.name]))


def _worded(
    field: str, was: object, now: object, agent: AgentSpec, stored: Sequence[AgentSpec]
) -> str:
    whose = "" if agent is stored[0] else f" in its sub-agent {agent.name!r}"
    if now is _ABSENT and field.startswith(("policy of the ", "hook ", "review of ")):
        return f"a {field.removeprefix('policy of the ')}{whose} that is now missing"
    if isinstance(was, dict) and isinstance(now, dict):
        change = _change(was, now, ())
    elif field == "output schema":
        change = "it had none" if was is None else "it now has none"
    else:
        change = f"it was {was!r:.200}, and is now " + (
            "missing" if now is _ABSENT else f"{now!r:.200}"
        )
    return f"another {field}{whose}: {change}"


def _change(was: object, now: object, path: tuple[str, ...]) -> str:
    """The first place at which two schemas differ."""
    parts: list[tuple[str, object, object]] = []
    if isinstance(was, dict) and isinstance(now, dict):
        # A parameter that comes or goes changes `required` too, and says more.
        keys = sorted({**was, **now}, key=lambda key: key != "properties")
        parts = [(key, was.get(key, _ABSENT), now.get(key, _ABSENT)) for key in keys]
    elif isinstance(was, list) and isinstance(now, list) and dict in map(type, was):
        parts = [(str(n), *it) for n, it in enumerate(zip_longest(was, now, fillvalue=_ABSENT))]
    for key, old, new in parts:
        if old != new:
            is_container = key in ("properties", "$defs") and type(old) is type(new)
            return _change(old, new, path if is_container else (*path, key))
    place = repr(".".join(path)[:200])
    if was is _ABSENT or now is _ABSENT:
        return f"{place} is {'new' if was is _ABSENT else 'gone'}"
    return f"{place} was {_shown(was)}, and is now {_shown(now)}"


def _shown(value: object) -> str:
    text = jsontext.encode(value).decode()
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
