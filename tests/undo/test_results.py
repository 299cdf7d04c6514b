"""What an undo is given: the write's result in its type, and its arguments."""

import enum
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

from purra import Happened, Hooks, Image, Later, Limits, RunFailed, Sleep, Tool, tool
from purra.testing import ScriptedModel, call
from tests.support import agent_of, first
from tests.undo.hotel import Booking, ended, output

NOTHING = object()
ID, PICTURE, BOOKING = UUID(int=7), Image(b"\x89PNG"), Booking("a", 1)


class Model(pydantic.BaseModel):
    room: str
    price: Decimal


class Aliased(pydantic.BaseModel):
    booking_id: int = pydantic.Field(alias="bookingId")


class Optional(pydantic.BaseModel):
    booking_id: int | None = pydantic.Field(None, alias="bookingId")


@dataclass
class Mixed:
    model: Model
    day: date


class Strict(pydantic.BaseModel, strict=True):
    id: UUID
    day: date


class Renamed(msgspec.Struct, rename="camel"):
    booking_id: UUID


class Row(TypedDict):
    day: date


class Pair(NamedTuple):
    room: str
    number: int


class View(enum.Enum):
    SEA = "sea"


@dataclass
class Stay:
    bookings: list[Booking]
    guests: set[str] = field(default_factory=set)


class Opaque:
    def __repr__(self):
        return "opaque"


def writer(value, returns=NOTHING, asks=NOTHING):
    """A write that returns this value, and the list of what its undo has been given."""
    given = []

    async def undo(ctx, result):
        given.append(result)

    async def write():
        return value

    for function, name, hint in (write, "return", returns), (undo, "result", asks):
        if hint is not NOTHING:
            function.__annotations__[name] = hint
    return tool(policy="write", undo=undo)(write), given


async def undo_of(write, *, arguments=None, images=True, decide=None, **options):
    model = ScriptedModel([call(write.name, **arguments or {}), "Done."], images=images)
    async with agent_of(model, write, **options) as agent:
        run = await agent.submit("Go")
        if decide:
            await decide(run, (await run.wait()).pending[0].call_id)
        await run.result()
        return await output(agent.undo(run.id))


async def given_for(value, returns=NOTHING, asks=NOTHING, **options):
    write, given = writer(value, returns, asks)
    await undo_of(write, **options)
    [result] = given
    return result


@pytest.mark.parametrize(
    ("value", "returns"),
    [
        (BOOKING, Booking),
        (Stay([BOOKING], {"Ada"}), Stay),
        (Model(room="a", price=Decimal("1.10")), Model),
        (Aliased(bookingId=7), Aliased),
        ([Optional(bookingId=7)], list[Optional]),
        (Mixed(Model(room="a", price=1), date(2030, 1, 2)), Mixed),
        (Renamed(ID), Renamed | Model),
        ("sold out", Model | str),
        (Strict(id=ID, day=date(2030, 1, 2)), Strict),
        (Renamed(ID), Renamed),
        ({"day": date(2030, 1, 2)}, Row),
        (Pair("a", 1), Pair),
        *((it, str) for it in ('{"a": 1}', "[1]", "42", "null", '"quoted"', "", " 1 ", "已")),
        (42, int),
        (2**80, int),
        (1.5, float),
        (True, bool),
        (Decimal("1.10"), Decimal),
        (ID, UUID),
        (None, None),
        (View.SEA, View),
        ("7", Literal["7", "8"]),
        (datetime(2030, 1, 2, tzinfo=UTC), datetime),
        (timedelta(days=2), timedelta),
        (Path("/a/b"), Path),
        (b"\xff\x00", bytes),
        (None, Booking | None),
        (BOOKING, Booking | None),
        (BOOKING, Model | Booking),
        (BOOKING, Booking | str),
        ("sold out", Booking | str),
        ("42", str | None),
        (ID, UUID | str),
        ('"quoted"', UUID | str),
        (Decimal("1.10"), Decimal | None),
        (BOOKING, Booking | Later),
        (BOOKING, Annotated[Booking, "a booking"]),
        ([BOOKING], list[Booking]),
        ([], list[Booking]),
        (("a", 1), tuple[str, int]),
        ({1: BOOKING}, dict[int, Booking]),
        (PICTURE, Image),
        (PICTURE, Image | None),
        (None, Image | None),
        ([PICTURE], list[Image]),
        (["a plan", PICTURE], list[str | Image]),
        (BOOKING, "Booking"),
        ([BOOKING], list["Booking"]),
    ],
    ids=lambda it: f"{it!r:.30}",
)
async def test_the_result_comes_back_in_the_tools_type(value, returns):
    result = await given_for(value, returns)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize("returns", [NOTHING, Any, Opaque, "NotImported"])
async def test_with_no_usable_type_only_objects_and_arrays_are_decoded(returns):
    values = BOOKING, [1], "text", 42, None
    expected = [{"room": "a", "number": 1}, [1], "text", "42", "null"]
    assert [await given_for(it, returns) for it in values] == expected
    assert await given_for(BOOKING, returns, asks=Booking) == BOOKING


async def test_annotations_may_name_local_classes():
    @dataclass
    class Local:
        number: int

    given = []

    def undo(ctx, result: "Local"):
        given.append(result)

    @tool(policy="write", undo=lambda ctx, result: given.append(result))
    def typed() -> "Local":
        return Local(1)

    @tool(policy="write", undo=undo)
    def untyped():
        return Local(2)

    await undo_of(typed)
    await undo_of(untyped)
    assert given == [Local(1), Local(2)]


async def test_a_generators_items_come_back_in_a_list():
    def plain() -> Iterator[Booking]:
        yield BOOKING

    def full() -> Generator[Booking, None, None]:
        yield BOOKING

    async def awaited() -> AsyncIterator[Booking]:
        yield BOOKING

    given = []
    for function in plain, full, awaited:
        await undo_of(tool(policy="write", undo=lambda ctx, it: given.append(it))(function))
    assert given == [[BOOKING]] * 3


@pytest.mark.parametrize(
    ("value", "returns", "options"),
    [
        ("sold out", Booking, {}),
        ({"room": "a"}, Booking, {}),
        (
            BOOKING,
            Booking,
            {"hooks": Hooks(on_result=lambda ctx, tool, it: it.replace("room", ""))},
        ),
        (PICTURE, Image, {"images": False}),
    ],
)
async def test_a_misfit_fails_before_the_undo_unless_that_takes_text(value, returns, options):
    write, given = writer(value, returns)
    with pytest.raises(RunFailed, match="does not fit") as raised:
        await undo_of(write, **options)
    assert (raised.value.code, given) == ("undo_failed", [])
    assert isinstance(await given_for(value, returns, asks=returns | str, **options), str)


def break_on_long_text(ctx, tool, content):
    assert len(content) < 200


@pytest.mark.parametrize(
    ("value", "returns"),
    [(Booking("x" * 300, 1), Booking), ("x" * 300, str), ([1] * 300, NOTHING)],
    ids=["struct", "str", "list"],
)
@pytest.mark.parametrize(
    "options",
    [{"limits": Limits(tool_result_bytes=200)}, {"hooks": Hooks(on_result=break_on_long_text)}],
    ids=["cut", "withheld"],
)
async def test_a_result_that_is_not_whole_is_never_given(value, returns, options):
    write, given = writer(value, returns, asks=str)
    with pytest.raises(RunFailed, match="withheld, or cut") as raised:
        await undo_of(write, **options)
    assert (raised.value.code, given) == ("undo_failed", [])
    assert await given_for(value, returns, asks=str | None, **options) is None


async def test_the_result_is_the_one_after_on_result():
    hooks = Hooks(on_result=lambda ctx, tool, content: Booking("hidden", 1))
    assert await given_for(BOOKING, Booking, hooks=hooks) == Booking("hidden", 1)
    assert await given_for(Sleep(0, BOOKING), Sleep, Booking, hooks=hooks) == Booking("hidden", 1)


async def test_a_result_that_came_later():
    def resolve(run, call_id):
        return run.resolve(call_id, ID)

    assert await given_for(Later(), Later, asks=UUID | str, decide=resolve) == ID


async def test_a_result_that_a_person_gave_in_their_own_words():
    given = []

    def undo(ctx, result: Booking | str):
        given.append(result)

    @tool(policy="write", undo=undo)
    async def book() -> Booking:
        raise ConnectionError

    await undo_of(book, decide=lambda run, call_id: run.reconcile(call_id, Happened("I rang.")))
    assert given == ["I rang."]


async def test_a_sleep_that_was_cut_short_adds_no_note():
    write, given = writer(Sleep(3600, BOOKING), Sleep, asks=Booking)
    async with agent_of([call("write")], write) as agent:
        await first(run := await agent.submit("Go"), "run.sleeping")
        await run.cancel()
        await run.wait()
        await output(agent.undo(run.id))
    assert given == [BOOKING]


async def test_the_arguments_are_converted_amended_and_filled_in():
    given = []

    def undo(ctx, result, **arguments):
        given.append((result, arguments))

    @tool(policy="confirm", undo=undo)
    def book(day: date, nights: int, view: View = View.SEA) -> Booking:
        return BOOKING

    def amend(run, call_id):
        return run.approve(call_id, arguments={"day": "2030-01-03", "nights": 2})

    asked = {"day": "2030-01-02", "nights": "2"}
    await undo_of(book, arguments=asked, decide=lambda run, call_id: run.approve(call_id))
    await undo_of(book, arguments=asked, decide=amend)
    assert given == [
        (BOOKING, {"day": date(2030, 1, day), "nights": 2, "view": View.SEA}) for day in (2, 3)
    ]


def by_hand(function, undo, **properties):
    schema = {"type": "object", "properties": properties}
    return Tool(function, name="book", parameters=schema, policy="write", undo=undo)


async def test_a_tool_with_a_schema_of_its_own_gives_its_functions_defaults():
    given = []

    def book(ctx, room, nights=1, client=None) -> Booking:
        return BOOKING

    def undo(ctx, result, room, nights):
        given.append((result, room, nights))

    write = by_hand(book, undo, room={"type": "string"}, nights={"type": "integer"})
    await undo_of(write, arguments={"room": "a", "nights": "2"})
    await undo_of(write, arguments={"room": "a"})
    assert given == [(BOOKING, "a", 2), (BOOKING, "a", 1)]


async def test_an_argument_that_the_undo_does_not_take_fails_it_without_doubt():
    write = by_hand(lambda **arguments: "booked", lambda ctx, result, room: None, room={})
    with pytest.raises(RunFailed, match="cannot be called"):
        await undo_of(write, arguments={"room": "a", "view": "sea"})


async def test_an_undo_may_be_any_callable():
    given = []

    class Desk:
        async def __call__(self, ctx, result: Booking):
            given.append(result)

    async def bound(client, ctx, result: Booking, *, reason):
        given.append(result)

    def steps(ctx, result: Booking):
        yield "first"
        given.append(result)

    for undo in Desk(), partial(bound, "client", reason="asked"), steps:
        await undo_of(tool(policy="write", name="book", undo=undo)(lambda: BOOKING))
    assert given == [BOOKING] * 3


async def test_a_compaction_does_not_shorten_the_result():
    write, given = writer(long := "word " * 5000, str)
    model = ScriptedModel([call("write"), "Done."], context_window=2000)
    async with agent_of(model, write) as agent:
        await output(agent.undo((await ended(agent.submit("Go"))).id))
    assert len(model.requests[-1].messages[-1].text) < len(long)
    assert given == [long]
