r"""Book a trip: reserve a seat, charge once a person approves, and send a reminder the day before.

    export OPENAI_API_KEY=...    # or name another model in PURRA_MODEL
    python -m examples.trip
    ar run examples.trip:booking \
        '{"traveller": "Ada", "city": "Oslo", "departs": "2026-06-01T09:00:00Z"}'

Kill it at any point and resume its Run: there is still one seat, one charge and one reminder.
"""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from examples import model_name
from examples.airline import Airline, Seat
from purra import Agent, Budgets, Flow, SqliteRepository, ToolContext, ToolError, Workflow, tool
from purra.models import from_name

DAY = timedelta(days=1)


@dataclass(frozen=True)
class Trip:
    traveller: str
    city: str
    departs: datetime


async def book(flow: Flow[Airline], trip: Trip) -> str:
    """Each `await` is a step. After a restart, those that had ended are not taken again."""
    seat = await flow.call(reserve, trip.traveller, trip.city)
    try:
        await flow.call(charge, trip.traveller, seat.cents)  # waits for a person
    except ToolError:  # they said no, or the card did
        await flow.undo()
        return f"Nothing was charged, and seat {seat.number} is free again."

    note = await flow.run(guide, f"What should I see in {trip.city}?")

    now = await flow.step(time.time)
    await flow.sleep((trip.departs - DAY).timestamp() - now)  # needs no running process
    await flow.call(remind, trip.traveller, f"Your seat is {seat.number}. {note}")
    return f"{trip.traveller} flies to {trip.city} in seat {seat.number}."


# A write that a crash cuts off is made again under the same key, and the airline ignores a repeat.


def release(ctx: ToolContext[Airline], result: Seat, traveller: str, city: str) -> None:
    ctx.deps.release(result, key=ctx.idempotency_key)


@tool(policy="write", idempotent=True, undo=release)
def reserve(ctx: ToolContext[Airline], traveller: str, city: str) -> Seat:
    return ctx.deps.reserve(traveller, city, key=ctx.idempotency_key)


@tool(policy="confirm", idempotent=True)
def charge(ctx: ToolContext[Airline], traveller: str, cents: int) -> None:
    ctx.deps.charge(traveller, cents, key=ctx.idempotency_key)


@tool(policy="write", idempotent=True)
def remind(ctx: ToolContext[Airline], traveller: str, text: str) -> None:
    ctx.deps.send(traveller, text, key=ctx.idempotency_key)


guide = Agent(
    from_name(model_name()),
    name="guide",
    instructions="You are a travel guide. Answer in one short sentence.",
    response_presentation="direct",
)

booking = Workflow(
    book,
    tools=[reserve, charge, remind],
    agents=[guide],
    deps=Airline(Path(".demo/airline.db")),
    repository=SqliteRepository("runs.db"),
    budgets=Budgets(max_run_generation_tokens=4096),
)


async def main() -> None:
    trip = Trip("Ada", "Oslo", departs=datetime.now(UTC) + DAY + timedelta(seconds=3))
    async with booking.repository, booking:
        run = await booking.submit(trip)
        [payment] = (await run.wait()).pending
        question = f"Charge ${payment.arguments['cents'] / 100:.2f} for Run {run.id}? [y/N] "
        if input(question).lower().startswith("y"):
            await run.approve(payment.call_id)
        else:
            await run.reject(payment.call_id)
        print((await run.result()).output)


if __name__ == "__main__":
    asyncio.run(main())
