"""The Runs in `signatures-0.1.db`, which each wait to call a tool with another signature.

Release 0.1 wrote that fixture, with `asyncio.run(write(path))`, so this uses only what 0.1 has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID

from msgspec import Meta, Struct
from pydantic import BaseModel, Field

from purra import Agent, Budgets, SqliteRepository, Tool, tool
from purra.testing import ScriptedModel, call

T = TypeVar("T")
AT = "2027-03-04T09:15:00"


class Order(BaseModel):
    class Status(Enum):
        open = "open"

    status: Status
    cents: Annotated[int, "In cents"] = 0


class Invoice(BaseModel):
    class Status(Enum):
        due = "due"

    status: Status


class Sale:
    @dataclass
    class Line:
        at: datetime


class Refund:
    @dataclass
    class Line:
        cents: int
        notes: list[str] = field(default_factory=list)


class Bus(Struct, tag=True):
    leaves: time


class Walk(Struct, tag=True):
    takes: timedelta


class Window(NamedTuple):
    opens: time


class Diary(TypedDict):
    days: dict[date, list[datetime]]


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Thread:
    at: datetime
    replies: "list[Thread]"


@dataclass
class Arguments:
    at: time


class Ledger(BaseModel):
    order: Order
    invoice: Invoice


First, Second = make_dataclass("Made", [("a", int)]), make_dataclass("Made", [("b", time)])
First.__module__ = Second.__module__ = "types"  # as on Python 3.11, which wrote the fixture


def plain(a: int, b: str = "b", c: Literal["x", "y"] = "x", d: str = None): ...  # noqa: RUF013
def times(a: datetime, b: time | None = None, c: date = date.min, d: UUID | None = None): ...
def zones(a: Annotated[datetime, Meta(tz=False)], b: Annotated[time, Meta(tz=True)] = time.min): ...
def notes(a: Annotated[int, "In cents"], b: Sequence[Annotated[Decimal, "A price"]] = ()): ...
def models(a: Order, b: Invoice): ...
def classes(a: Sale.Line, b: Refund.Line): ...
def factory(a: First, b: Second): ...
def mixed(a: datetime, b: list[Order], c: Order.Status, d: int = Field(1, gt=0)): ...
def structs(a: Bus | Walk | int | None, b: Window | None = None): ...
def nested(a: Box[Diary], b: Thread | None = None, c: Arguments | None = None): ...
def lax(a: int = Field(gt=0)): ...


CALLS = {
    plain: {"a": 1},
    times: {"a": AT},
    zones: {"a": AT},
    notes: {"a": 1, "b": ["1.5"]},
    models: {"a": {"status": "open"}, "b": {"status": "due"}},
    classes: {"a": {"at": AT}, "b": {"cents": 1}},
    factory: {"a": {"a": 1}, "b": {"b": "09:15:00"}},
    mixed: {"a": AT, "b": [], "c": "open"},
    structs: {"a": {"type": "Bus", "leaves": "09:15:00"}},
    nested: {"a": {"item": {"days": {"2027-03-04": [AT]}}}},
    lax: {"a": "007"},
}
OUTPUTS = {
    Thread: f'{{"at": "{AT}", "replies": []}}',
    Ledger: '{"order": {"status": "open"}, "invoice": {"status": "due"}}',
}


def agent_for(name, it, arguments, repository, answer="Done.", **options):
    def reply(request):
        return answer if request.messages[-1].role == "tool" else call(it.name, **arguments)

    return Agent(
        ScriptedModel(reply),
        name=name,
        tools=[it],
        repository=repository,
        budgets=Budgets(None),
        response_presentation="direct",
        **options,
    )


def confirmed(function):
    return tool(policy="confirm", name="it")(function)


def with_child(repository, function=times, output_type=Thread):
    answer = OUTPUTS[Thread]
    child = agent_for(
        "child", confirmed(function), CALLS[times], None, answer, output_type=output_type
    )
    return agent_for("parent", child.as_tool(description="Ask"), {"task": "Go"}, repository)


def build(repository):
    """An Agent for each Run, by the Run's id."""
    agents = {"parent": with_child(repository)}
    for function, arguments in CALLS.items():
        name = function.__name__
        agents[name] = agent_for(name, confirmed(function), arguments, repository)
    for kind, answer in OUTPUTS.items():
        name, it = kind.__name__, confirmed(plain)
        agents[name] = agent_for(name, it, {"a": 1}, repository, answer, output_type=kind)
    schema = {"properties": {"a": {"type": "integer"}}}
    it = Tool(plain, name="it", parameters=schema, policy="confirm")
    return agents | {"schema": agent_for("schema", it, {"a": 1}, repository)}


async def write(path):
    async with SqliteRepository(path) as repository:
        for name, agent in build(repository).items():
            async with agent:
                run = await agent.submit("Go", run_id=name)
                assert (await run.wait()).status == "waiting", name
