"""The configuration that a Run starts with, and the digests by which Runs are grouped."""

from collections.abc import Sequence
from hashlib import sha256
from json import dumps
from typing import Any, Literal

from msgspec import Struct, structs

from purra.core.values.budgets import Budgets
from purra.core.values.limits import Limits, Retries
from purra.core.values.model import ModelCapabilities

Presentation = Literal["model_live", "none", "direct"]
"""How an Agent's answer is written and shown: its `response_presentation`.

- "model_live" keeps the model's working text private. An Agent with tools makes one more model
  call, which writes the answer and streams it.
- "direct" streams all text as it comes, including text before a tool call, with no extra call.
- "none" streams no answer and makes no extra call. Read the answer from the Run's result.
"""
PlanningMode = Literal["auto", "reactive", "planned"]
"""Whether a Run makes a plan: the `planning_mode` of `Agent.submit`.

"auto" lets the model decide, if the Agent has a planner. "reactive" never plans. "planned" always
plans first, and raises `planner_missing` if the Agent has no planner.
"""
Policy = Literal["read", "write", "confirm"]
"""Says whether a tool has side effects, and so whether it is safe to run twice.

- "read" has none. It runs in parallel with other calls, and runs again after a crash.
- "write" has side effects. Writes run one at a time, and each is recorded before it starts. One
  that is interrupted is *uncertain*, and is not repeated unless that is known to be safe.
- "confirm" is a write that first waits for a person's approval.
"""
OnChange = Literal["refuse", "adopt"]
AfterFailedWrite = Literal["continue", "skip"]
IfBusy = Literal["refuse", "queue", "steer", "interrupt"]

# Raise it when a type gets another schema, and keep a way to make the old one for stored Runs.
SCHEMA_VERSION = 2


class Grant(Struct, frozen=True, omit_defaults=True):
    """What a sub-agent's tool allows its child Run. `agent` is an index into the tree's Agents."""

    agent: int
    allowed_tools: tuple[str, ...] | None = None
    budgets: Budgets | None = None

    @property
    def has_max_cost(self) -> bool:
        return self.budgets is not None and self.budgets.max_cost is not None

    def narrow(self, parents_tools: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """The tools that both this grant and the child's parent allow. None means all."""
        if parents_tools is None or self.allowed_tools is None:
            return self.allowed_tools if parents_tools is None else parents_tools
        return tuple(name for name in parents_tools if name in self.allowed_tools)


class ToolEntry(Struct, frozen=True, omit_defaults=True):
    """A tool's description, as a Run stores it.

    Beside the public policies, an "input" tool is answered by the host, and an "agent" tool by a
    child Run. `defaults` has a digest of each default that `parameters` does not show. Only a
    workflow's tool has a `result_schema`, against which a result from the host is checked.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    policy: Literal[Policy, "input", "agent"]
    idempotent: bool = False
    requires_planning: bool = False
    child: Grant | None = None
    defaults: dict[str, str] | None = None
    has_review: bool = False
    has_undo: bool = False
    result_schema: dict[str, Any] | None = None


class AgentSpec(Struct, frozen=True, omit_defaults=True):
    """An Agent's description, as a Run stores it.

    `plans`, `gathers` and `compacts` say which features it uses. `schema_version` says by which
    rules its schemas were made from Python types. Those of release 0.1 are version 1.

    For a `Fallback`, `model` has the first one's name and sizes, and only the abilities that all
    of them share. `fallbacks` has the others. `version` is the one that the host gave the Agent.
    `hooks` has the names of its hooks. A Workflow is described in the same way, with its agents
    among its tools, and a `model` that is never called.
    """

    name: str
    model: ModelCapabilities
    presentation: Presentation
    instructions: str | None = None
    tools: tuple[ToolEntry, ...] = ()
    retries: Retries = Retries()
    limits: Limits = Limits()
    output_schema: dict[str, Any] | None = None
    plans: bool = False
    gathers: bool = False
    compacts: bool = True
    schema_version: int = 1
    fallbacks: tuple[ModelCapabilities, ...] = ()
    version: int = 0
    hooks: tuple[str, ...] = ()
    skips_after_failed_write: bool = False
    is_workflow: bool = False

    @property
    def kind(self) -> str:
        """The name of the class that it describes, for messages."""
        return "Workflow" if self.is_workflow else "Agent"

    def model_at(self, index: int) -> ModelCapabilities:
        return self.fallbacks[index - 1] if index else self.model

    @property
    def models(self) -> tuple[ModelCapabilities, ...]:
        return self.model, *self.fallbacks

    def with_models(self, models: Sequence[ModelCapabilities]) -> "AgentSpec":
        return structs.replace(self, model=models[0], fallbacks=tuple(models[1:]))


def requirements(spec: AgentSpec) -> dict[str, object]:
    """What any Agent must share with `spec` to drive its Runs, by the name of each field."""
    fields: dict[str, object] = {
        "agent name": spec.name,
        "model": spec.model.model,
        "response_presentation": spec.presentation,
        "output schema": without_prose(spec.output_schema),
        "planner": spec.plans,
    }
    for number, model in enumerate(spec.fallbacks, 1):
        fields[f"fallback model {number}"] = model.model
    for tool in spec.tools:
        fields[f"policy of the tool {tool.name!r}"] = tool.policy
        fields[f"schema of the tool {tool.name!r}"] = without_prose(tool.parameters)
    return fields | dict.fromkeys(guards(spec), True)


def guards(spec: AgentSpec) -> list[str]:
    """Its hooks and its tools' reviews, in words."""
    reviews = [f"review of the tool {tool.name!r}" for tool in spec.tools if tool.has_review]
    return [*(f"hook {name!r}" for name in spec.hooks), *reviews]


def fingerprint(agents: Sequence[AgentSpec]) -> str:
    """A digest of the `requirements`."""
    links = [[tool.child.agent for tool in agent.tools if tool.child] for agent in agents]
    # One schema can stand for different types in different versions. 0.1 left the version out.
    versions = [agent.schema_version for agent in agents[:1] if agent.schema_version > 1]
    return digest([list(map(requirements, agents)), links, *versions])


def stored_config(agents: Sequence[AgentSpec], former: Sequence[str] = ()) -> str:
    """A Run's `config` in a store. Runs that share it can be driven by the same Agents.

    `former` has the fingerprints that the Run has been adopted away from.
    """
    own, version = fingerprint(agents), agents[0].version
    return digest([own, version, *former]) if version or former else own


def binding(agent: AgentSpec, scope: object) -> str:
    """A digest of what all the Runs of a session must have in common."""
    return digest([agent.name, scope, agent.presentation])


def digest(value: object) -> str:
    """A short fingerprint of JSON data, whatever the order of its keys."""
    return sha256(dumps(value, sort_keys=True).encode()).hexdigest()[:32]


_PROSE = frozenset({"description", "title", "examples", "$comment"})
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_DATA = frozenset({"const", "enum"})


def default_of(schema: dict[str, Any]) -> Any:
    """A schema's default. That of a set is sorted, since its order differs between processes."""
    default, members = schema["default"], schema.get("anyOf")
    forms = [schema, *members] if isinstance(members, list) else [schema]
    is_set = any(isinstance(it, dict) and it.get("uniqueItems") for it in forms)
    return sorted(default, key=digest) if is_set and isinstance(default, list) else default


def without_prose(schema: Any) -> Any:
    """A schema without its descriptions, so that rewording them does not block a resume."""
    if isinstance(schema, list):
        return [without_prose(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: without_prose(item) for name, item in value.items()}
        elif key == "required" and isinstance(value, list):
            kept[key] = sorted(value)  # type: ignore[assignment]
        elif key == "default":
            kept[key] = default_of(schema)
        elif key not in _PROSE:
            kept[key] = value if key in _DATA else without_prose(value)
    return kept
