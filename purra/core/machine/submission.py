"""Validates what a caller submits, before anything is stored or sent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import msgspec

from purra.core.journal.private_events import RunRequest
from purra.core.machine.agent_loop import costs, model_budget
from purra.core.machine.state import Tree
from purra.core.values import jsontext, openai_messages
from purra.core.values.budgets import Budgets
from purra.core.values.checks import check_choice, check_count, check_type
from purra.core.values.config import AgentSpec, PlanningMode
from purra.core.values.errors import PurraError, invalid
from purra.core.values.labels import check_labels
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import File, Image, Message, Part, Role
from purra.core.values.model import ModelCapabilities

Input = str | Sequence[Message | Mapping[str, Any]]

_MESSAGES = msgspec.json.Decoder(tuple[Message, ...])


def validate(
    agents: Sequence[AgentSpec],
    input: Input,
    budgets: Budgets,
    *,
    scope: Any = None,
    allowed_tools: Iterable[str] | None = None,
    planning_mode: PlanningMode = "auto",
    max_generation_tokens: int | None = None,
    result_capacity_target_tokens: int | None = None,
    labels: Mapping[str, str] | None = None,
    priority: int = 0,
) -> RunRequest:
    agent, known = agents[0], (tool.name for agent in agents for tool in agent.tools)
    check_type("budgets", budgets, Budgets, "a Budgets")
    names = None if allowed_tools is None else check_allowed_tools(known, allowed_tools)
    if budgets._counts_tokens or len(agents) > 1:
        check_can_keep_budgets(agents, budgets, names)
    check_choice("planning_mode", planning_mode, get_args(PlanningMode))
    if planning_mode == "planned" and not agent.plans:
        raise PurraError("planner_missing", "planning_mode='planned' needs a planner_factory.")
    if max_generation_tokens is not None:
        check_count("max_generation_tokens", max_generation_tokens, least=1)
    if result_capacity_target_tokens is not None:
        check_count("result_capacity_target_tokens", result_capacity_target_tokens, least=1)
    if type(priority) is not int or abs(priority) >= 2**31:
        raise invalid(f"priority must be a whole number within 32 bits, not {priority!r:.80}.")
    if scope is not None:
        scope = _as_stored(scope, "scope", agent.limits, "input_bytes", agent.limits.input_bytes)
    return RunRequest(
        to_messages(agent, input),
        budgets,
        scope,
        names,
        planning_mode,
        max_generation_tokens,
        result_capacity_target_tokens,
        labels=check_labels(labels),
        priority=priority,
    )


def validate_fork(
    agents: Sequence[AgentSpec], origin: Tree, input: Input | None, budgets: Budgets | None
) -> RunRequest:
    """The origin's request. With no other `input`, it gains the messages that steered that Run."""
    asked, known = origin.root.request, {tool.name for agent in agents for tool in agent.tools}
    if input is None:
        input = [*asked.input, *(it for stored in origin.root.received for it in stored.messages)]
    return validate(
        agents,
        input,
        asked.budgets if budgets is None else budgets,
        scope=asked.scope,
        allowed_tools=asked.allowed_tools and [it for it in asked.allowed_tools if it in known],
        planning_mode=asked.planning_mode,
        max_generation_tokens=asked.max_generation_tokens,
        result_capacity_target_tokens=asked.result_capacity_target_tokens,
        labels=asked.labels,
        priority=asked.priority,
    )


def check_can_keep_budgets(
    agents: Sequence[AgentSpec], budgets: Budgets, names: tuple[str, ...] | None
) -> None:
    """A budget covers the Agent, and each sub-agent that the Run is allowed to call."""
    reached = [(0, names, budgets.max_cost is not None)]
    for index, names, has_max_cost in reached:
        agent = agents[index]
        whose = f" It is the model of the sub-agent {agent.name!r}." if index else ""
        if (budgets._counts_tokens or has_max_cost) and not agent.model.reports_usage:
            raise PurraError("usage_unavailable", model_budget.NEEDS_USAGE + whose)
        unpriced = [
            model for model in agent.models if model.price is None and not agent.is_workflow
        ]
        if has_max_cost and unpriced and "setup" not in agent.hooks:  # which may give another
            raise PurraError("price_unknown", costs.needs_price(unpriced[0], "max_cost") + whose)
        for tool in agent.tools:
            if (grant := tool.child) and (names is None or tool.name in names):
                child = grant.agent, grant.narrow(names), has_max_cost or grant.has_max_cost
                if child not in reached:
                    reached.append(child)


def _as_stored(value: object, what: str, limits: Limits, limit: str, most_bytes: int) -> Any:
    """A copy of `value` as it will read after a restart."""
    jsontext.check_depth(value, what=what, max_depth=limits.json_depth)
    try:
        data = jsontext.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"{what} must be JSON data: {error}.") from None
    if len(data) > most_bytes:
        raise exceeded(f"The size of {what}", limit, most_bytes)
    return jsontext.decode(data)


def check_allowed_tools(tools: Iterable[str], names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise invalid(f"allowed_tools takes a list of names: write [{names!r}].")
    check_type("allowed_tools", names, Iterable, "a list of names")
    known = list(dict.fromkeys(tools))
    names = tuple(names)
    for name in names:
        if name not in known:
            raise invalid(f"allowed_tools names {name!r}, but the Agent's tools are {known}.")
    return names


def to_messages(agent: AgentSpec, input: Input) -> tuple[Message, ...]:
    messages: tuple[Message, ...]
    if isinstance(input, str):
        messages = (Message("user", input),)
    elif isinstance(input, list | tuple):
        messages = tuple(map(_message, input))
    else:
        raise invalid(f"input must be a string or a list of messages, not {type(input).__name__}.")
    parts = [part for message in messages for part in _parts(message)]
    if size_of(messages) > agent.limits.input_bytes:
        raise exceeded("The Run's input", "input_bytes", agent.limits.input_bytes)
    if all(isinstance(part, str) and (not part or part.isspace()) for part in parts):
        raise invalid("The input is empty. Give the agent a message.")
    if isinstance(input, str):
        return messages
    check_model_takes(agent.model, messages)
    try:
        return as_stored(messages)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"The input has a malformed message: {error}.") from None


def check_model_takes(model: ModelCapabilities, messages: Iterable[Message]) -> None:
    parts = [part for message in messages for part in _parts(message)]
    for kind, noun, option in (Image, "an image", "images"), (File, "a file", "files"):
        if not getattr(model, option) and any(isinstance(part, kind) for part in parts):
            raise PurraError(
                "capability_missing",
                f"The input has {noun}, but the gateway for {model.model} says that it takes "
                f"none. If the model does, pass {option}=True to the gateway.",
            )


def check_from_user(messages: Iterable[Message]) -> None:
    if any(message.role != "user" or message.tool_calls for message in messages):
        raise invalid("A Run can be steered only with messages whose role is 'user'.")


def amended_arguments(arguments: object, limits: Limits) -> dict[str, Any]:
    """A copy of an approver's arguments, as they will read after a restart."""
    check_type("arguments", arguments, Mapping, "a dict of all the call's arguments")
    assert isinstance(arguments, Mapping)
    size = "arguments_bytes", limits.arguments_bytes
    stored: dict[str, Any] = _as_stored(dict(arguments), "arguments", limits, *size)
    return stored


def size_of(messages: Iterable[Message]) -> int:
    return sum(sum(map(_size, _parts(it))) + _size_beside_content(it) for it in messages)


def _size(part: Part) -> int:
    if isinstance(part, str):
        return jsontext.utf8_size(part)
    # Text would be stored as it is, and read back as base64.
    check_type(f"{type(part).__name__}.data", part.data, bytes | bytearray | memoryview, "bytes")
    return len(part.data)


def _size_beside_content(message: Message) -> int:
    if not message.tool_calls and message.provider_state is None:
        return 0
    try:
        return len(jsontext.encode((message.tool_calls, message.provider_state)))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"The input has a malformed message: {error}.") from None


def _message(item: object) -> Message:
    if not isinstance(item, Message):
        item = openai_messages.to_message(item)
    check_choice("A message's role", item.role, get_args(Role))
    if item.role == "tool" and not item.tool_call_id:
        raise invalid("A message with the role 'tool' needs a tool_call_id.")
    return item


def _parts(message: Message) -> Sequence[Part]:
    content = message.content
    parts = content if isinstance(content, tuple) else (content,)
    if not all(isinstance(part, Part) for part in parts):
        raise invalid(
            f"A message's content must be a string, or a list of strings, Images and Files, "
            f"not {content!r:.80}."
        )
    return parts


def as_stored(messages: object) -> tuple[Message, ...]:
    """Convert messages, or their JSON form, to what a reader of the journal would get."""
    return jsontext.decode(jsontext.encode(messages), _MESSAGES)
