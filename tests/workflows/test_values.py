"""Values keep their types, and one that cannot is refused with the name of its step."""

import os
import sys
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import Path
from subprocess import run as run_command
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest.mock import Mock

import pydantic
import pytest

from purra import Image, Limits, PurraError, Run, Tool, Workflow, tool
from tests.workflows.shop import Seat, ended, error_of, output_of, same


class Cabin(Enum):
    ECONOMY = "y"
    BUSINESS = "c"


class Guest(pydantic.BaseModel):
    name: str = pydantic.Field(alias="fullName")
    born: date


@dataclass
class Trip:
    seats: list[Seat]
    cabin: Cabin
    at: datetime
    total: Decimal
    tags: frozenset[str]
    by_day: dict[int, tuple[str, bytes]]
    ticket: Path


TRIP = Trip(
    [Seat("1A", 5)],
    Cabin.BUSINESS,
    datetime(2027, 1, 2, tzinfo=UTC),
    Decimal("1.10"),
    frozenset("abc"),
    {1: ("x", b"\x00\xff")},
    Path("a/b.pdf"),
)
TYPED = [
    (Trip, TRIP),
    (Guest, Guest(fullName="Ada", born=date(1990, 1, 1))),
    (Seat | None, None),
    (int | str, "12"),
    (int | str, 12),
    (str, '"quoted"'),
    (str, "null"),
    (str, ""),
    (str, "\ud800 é"),
    (tuple[int, ...], (1, 2)),
]


@pytest.mark.parametrize(("hint", "value"), TYPED, ids=range(len(TYPED)))
async def test_a_value_keeps_its_type_everywhere_and_after_a_restart(shop, hint, value):
    seen = []

    async def typed(given: hint) -> hint:
        seen.append(given)
        return given

    echo = tool(policy="read")(typed)

    async def book(flow, input: hint) -> hint:
        seen.extend([input, await flow.step(typed, input), await flow.call(echo, input)])
        await flow.call(shop.charge, 1)
        return input

    async with shop.workflow(book, echo) as workflow:
        seen.append((await ended(workflow, value)).final_output)
    assert [(type(it), it) for it in seen] == [(type(value), value)] * 9


@pytest.mark.parametrize("value", ["12", 12, "true", True, None, "plain", [1.5], {"a": "1"}, "[1]"])
async def test_plain_data_needs_no_annotation(value):
    echo = tool(policy="read")(same)

    async def book(flow, input):
        return input, await flow.step(same, input), await flow.call(echo, input)

    assert await output_of(book, value, tools=[echo]) == [value] * 3


async def test_the_usual_sources_of_chance_need_no_annotation(shop):
    seen = []
    lookalike = {"$type": "UUID", "value": "x"}

    async def book(flow, _):
        steps = uuid.uuid4, partial(datetime.now, UTC), partial(os.urandom, 4), lambda: lookalike
        seen.append([await flow.step(it) for it in steps])
        await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        await ended(workflow)
    assert seen[0] == seen[1]
    assert [type(it) for it in seen[0]] == [uuid.UUID, datetime, bytes, dict]


async def test_the_function_gets_a_copy_that_it_may_change():
    kept = [1]

    async def book(flow, _):
        (await flow.step(lambda: kept)).append(2)

    await output_of(book)
    assert kept == [1]


async def test_an_image_and_a_tool_with_a_schema_reach_the_function():
    @tool(policy="read")
    async def photo() -> Image:
        return Image(b"png", "image/png")

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    double = Tool(lambda n: {"n": n * 2}, name="double", parameters=schema, policy="read")

    async def book(flow, _):
        return (await flow.call(photo)).data.decode(), await flow.call(double, n=2)

    assert await output_of(book, tools=[photo, double]) == ["png", {"n": 4}]


async def test_annotations_may_name_local_types_even_after_replace():
    @dataclass
    class Local:
        n: int

    async def make() -> "Local":
        return Local(2)

    async def book(flow, input: "Local") -> "Local":
        return Local(input.n + (await flow.step(make)).n)

    async with Workflow(book).replace(name="other") as workflow:
        snapshot = await ended(workflow, Local(1))
        assert snapshot.final_output == Local(3)
        opened = await Run.open(workflow.repository, snapshot.run_id)
        assert (await opened.result()).output == {"n": 3}


def test_arguments_are_compared_alike_in_each_process():
    source = """if True:
        import asyncio, enum, sys
        from purra import SqliteRepository, Workflow, tool
        Kind = enum.Enum("Kind", "a b c d e")
        @tool(policy="confirm")
        async def tag(names: set[str], kinds: set[Kind], by_day: dict[int, set[str]]): ...
        async def book(flow, _):
            await flow.step(len, {*"abcdef"})
            await flow.call(tag, {*"abcdef"}, {*Kind}, {1: {*"abcdef"}})
        async def main():
            async with SqliteRepository(sys.argv[1]) as runs:
                async with Workflow(book, tools=[tag], repository=runs) as workflow:
                    await (await workflow.submit(None, run_id="r")).wait()
                    print(await workflow.stranded())
        asyncio.run(main())
    """
    with TemporaryDirectory() as folder:
        for seed in "12":
            command = [sys.executable, "-c", source, f"{folder}/runs.db"]
            env = os.environ | {"PYTHONHASHSEED": seed}
            done = run_command(command, env=env, capture_output=True, text=True)
            assert (done.stdout, done.stderr) == ("[]\n", "")


class Connection:
    __slots__ = ()


def _looped():
    looped = []
    looped.append(looped)
    return looped


def _wrong() -> int:
    return "seven"


def _formless() -> Connection:
    pytest.fail("it could never be journalled")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: Connection(), "type Connection has no JSON form"),
        (lambda: {"a": [Connection()]}, "type Connection has no JSON form"),
        (lambda: Seat("1A", 5), "with no annotation, its Seat would not keep its type"),
        (lambda: {1: "a"}, "with no annotation, its dict"),
        (lambda: float("nan"), "with no annotation, its float"),
        (lambda: "x" * 2000, "tool_result_bytes"),
        (_looped, "contains itself"),
        (_wrong, "does not fit its annotation"),
        (_formless, "Connection, has no JSON form"),
    ],
    ids=range(9),
)
async def test_a_step_s_result_that_cannot_be_stored_names_the_step(function, cause):
    async def book(flow, _):
        await flow.step(same, 1)
        await flow.step(function)

    error = await error_of(book, limits=Limits(tool_result_bytes=1000))
    assert error.code == "workflow_failed"
    assert f"step 2 (flow.step of {function.__name__})" in error.message
    assert cause in error.message


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: [Connection()], "has a Connection, which has no JSON form"),
        (lambda: "x" * 2000, "was cut at the limit tool_result_bytes"),
        (_wrong, "does not fit its annotation"),
    ],
    ids=range(3),
)
async def test_a_write_s_unusable_result_is_no_tool_error(function, cause):
    write = tool(policy="write", name="pay")(function)

    async def book(flow, _):
        try:
            await flow.call(write)
        except PurraError as error:
            return type(error).__name__ == "ToolError", error.code, str(error)

    limits = Limits(tool_result_bytes=1000)
    is_tool_error, code, message = await output_of(book, tools=[write], limits=limits)
    assert (is_tool_error, code) == (False, "invalid_output")
    assert "step 1 (flow.call of pay)" in message and cause in message


async def test_a_tool_whose_type_has_no_json_form_is_never_called():
    write = tool(policy="write", name="connect")(_formless)

    async def book(flow, _):
        await flow.call(write)

    assert "(flow.call of connect). It cannot be" in (await error_of(book, tools=[write])).message


@pytest.mark.parametrize(
    ("input", "cause"),
    [("1A", "Expected `object`"), (Seat("1A", "five"), "cents"), (Connection(), "no JSON form")],
    ids=range(3),
)
async def test_input_of_the_wrong_type_is_refused_and_nothing_is_stored(input, cause):
    async def book(flow, seat: Seat): ...

    async with Workflow(book) as workflow:
        with pytest.raises(PurraError, match=f"input of the workflow 'book'.*{cause}") as raised:
            await workflow.submit(input)
        assert raised.value.code == "invalid_argument"
        assert await workflow.repository.list_runs() == []


@pytest.mark.parametrize("output", ["five", Connection()], ids=range(2))
async def test_an_output_of_the_wrong_type_fails_the_run(output):
    async def book(flow, _) -> int:
        return output

    assert "The workflow failed at its output" in (await error_of(book)).message


@dataclass
class Approved:
    reason: str


@dataclass
class Declined:
    reason: str


async def test_a_union_whose_classes_look_alike_is_refused_before_anything_runs():
    def decide() -> list[Approved | Declined]:
        pytest.fail("its result could change its class")

    def record(verdict: Approved | Declined):
        pytest.fail("its argument could change its class")

    tools = [tool(policy="write")(it) for it in (decide, record)]
    steps = [
        lambda flow: flow.step(decide),
        lambda flow: flow.call(tools[0]),
        lambda flow: flow.call(tools[1], Declined("fraud")),
    ]

    async def book(flow, n: int):
        await steps[n](flow)

    async def typed(flow, verdict: Approved | Declined | None): ...

    for n in range(3):
        assert "cannot tell them apart" in (await error_of(book, n, tools=tools)).message
    with pytest.raises(PurraError, match="cannot tell them apart"):
        Workflow(typed)


async def test_a_pydantic_result_is_stored_in_the_form_that_is_read_back():
    class Receipt(pydantic.BaseModel, extra="forbid"):
        day: date
        fee: int = pydantic.Field(0, exclude=True)

        @pydantic.field_serializer("day")
        def in_words(self, day):
            return f"{day:%B %d}"

    receipt = Receipt(day=date(2027, 1, 2), fee=3)

    @tool(policy="write")
    async def pay() -> Receipt:
        return receipt

    async def book(flow, _):
        return await flow.call(pay) == receipt

    assert await output_of(book, tools=[pay]) is True


async def test_a_secret_and_a_model_that_changes_as_it_is_read_are_refused():
    class Login(pydantic.BaseModel):
        key: pydantic.SecretStr

    class Price(pydantic.BaseModel):
        cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]

    async def book(flow, input: Login | Price): ...

    async with Workflow(book) as workflow:
        for input, cause in (Login(key="sk-1"), "in the clear"), (Price(cents=1), "a validator"):
            with pytest.raises(PurraError, match=cause) as raised:
                await workflow.submit(input)
            assert "sk-1" not in str(raised.value)


async def test_classes_awaitables_and_mocks_can_be_used_in_steps():
    def later() -> Awaitable[Seat]:
        return same(Seat("2B", 1))

    client = Mock()

    async def book(flow, _) -> list[Seat]:
        await flow.step(id, client)
        return [await flow.step(Seat, "1A", 5), await flow.step(later)]

    assert await output_of(book) == [Seat("1A", 5), Seat("2B", 1)]
    assert client.mock_calls == []
