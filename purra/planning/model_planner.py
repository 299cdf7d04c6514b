"""The planner that asks the Run's own model."""

from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from purra.core.values import extraction, jsontext, prompts
from purra.core.values.errors import PurraError
from purra.core.values.limits import DEEPEST_JSON
from purra.core.values.messages import Message
from purra.core.values.plans import Plan, PlanStep, bad_plan
from purra.planning.notes import NoteParser
from purra.planning.protocol import PlanRequest, Tasks

_INSTRUCTIONS = """\
You plan an assistant's work. Reply with one JSON object and nothing else, in this form:
{{"notes": ["I am working out what to do."], \
"steps": [{{"id": "1", "goal": "...", "tools": ["..."], "depends_on": []}}]}}

First come the notes: one to three short sentences that tell the user what you are working out.
Then come the steps: as few as will do, and at most {max_steps}. A goal says what to do, with \
the details that it needs. A step can call only the tools that it lists, and runs after the \
steps whose ids it depends on.

The tools:
{tools}"""


class _Step(Struct):
    id: str | int
    goal: str
    tools: list[str] | None = None
    depends_on: list[str | int] | None = None


class _Reply(Struct):
    steps: list[_Step]


_load = partial(msgspec.convert, type=_Reply)


class ModelWorkPlanner:
    """The built-in planner, which asks the Run's own model for a plan.

    Pass the class itself: `Agent(planner_factory=ModelWorkPlanner)`. If the gateway does not
    stream, the Run fails with `capability_missing`.
    """

    def __init__(self, tasks: Tasks) -> None:
        if not tasks.capabilities.streaming:
            raise PurraError(
                "capability_missing",
                f"ModelWorkPlanner needs a gateway that streams, and {tasks.capabilities.model} "
                "does not. Use another gateway, or a planner of your own.",
            )
        self._tasks = tasks

    async def plan(self, request: PlanRequest) -> Plan:
        """Ask the model for a plan. Raises `invalid_plan` if the reply cannot be read as one."""
        tasks = self._tasks
        schema, notes = _schema(request), NoteParser(tasks.progress)
        text = await tasks.call(
            _messages(request),
            output_schema=schema if tasks.capabilities.structured_output else None,
            on_text=notes.feed,
        )
        try:
            found = extraction.extract(text, schema, _load, max_depth=DEEPEST_JSON)
        except (ValueError, PurraError) as error:
            raise bad_plan(f"it is not the JSON that was asked for ({error!s:.200})") from None
        return Plan([_step(step) for step in _load(jsontext.decode(found)).steps])


def _step(step: _Step) -> PlanStep:
    after = [str(id) for id in step.depends_on or ()]
    return PlanStep(str(step.id), step.goal, tools=step.tools or (), depends_on=after)


def _messages(request: PlanRequest) -> list[Message]:
    tools = "\n".join(f"- {tool.name}: {tool.description}" for tool in request.tools) or "(none)"
    lines = ["The conversation:", *map(prompts.retell, request.messages), ""]
    lines += [f"Step {step.id!r} is done: {step.goal}" for step in request.done]
    if request.failed:
        lines.append(
            f"Step {request.failed.id!r} failed: {request.failed.goal}\n"
            "Plan only what is left, with new ids. If nothing more can be done, give no steps."
        )
    elif request.done:  # so the Run has been steered
        lines.append(
            "The user has since sent another message. Plan for that, and for whatever is still "
            "wanted of the rest, with new ids."
        )
    if request.problem:
        lines.append(f"Your last plan was refused. {request.problem}")
    return [
        Message("system", _INSTRUCTIONS.format(max_steps=request.max_steps, tools=tools)),
        Message("user", "\n".join([*lines, "Write the plan."])),
    ]


def _schema(request: PlanRequest) -> dict[str, Any]:
    def strict_object(**properties: object) -> dict[str, Any]:
        shape = {"properties": properties, "required": list(properties)}
        return {"type": "object", **shape, "additionalProperties": False}

    def array(items: object, max_items: int) -> dict[str, Any]:
        return {"type": "array", "items": items, "maxItems": max_items}

    text, names = {"type": "string"}, [tool.name for tool in request.tools]
    step = strict_object(
        id=text,
        goal=text,
        tools=array({"type": "string", "enum": names} if names else text, len(names)),
        depends_on=array(text, request.max_steps),
    )
    return strict_object(notes=array(text, 3), steps=array(step, request.max_steps))
