"""`make demo`: a customer asks after an order and has it refunded, and the journal is replayed.

It uses the model that PURRA_MODEL names, or else starts a small one on this machine.
"""

import asyncio
import json
import os
import sys
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from ar_cli.console import Console
from ar_cli.keyboard import Keyboard
from ar_cli.sanitise import sanitise
from examples import local_model
from examples.shop import Shop
from examples.support_desk import support_agent
from purra import Agent, ModelGateway, PurraError, Run, SqliteRepository
from purra.models import OpenAIChat, from_name
from purra.models.http_gateway import HttpGateway

TURNS = ["Where is my order A1001?", "Please refund it."]


async def play(model: ModelGateway, folder: Path) -> None:
    shop = Shop(folder / "shop.db")
    async with (
        SqliteRepository(folder / "runs.db") as runs,
        support_agent(model, shop).replace(repository=runs) as agent,
    ):
        run_ids = [await take_turn(agent, message) for message in TURNS]
    await replay(folder / "runs.db", run_ids)
    print(f"\nRefunds in the ledger: {len(shop.refunds())}")


async def take_turn(agent: Agent[str], message: str) -> str:
    print(f"\nCustomer: {message}")
    run = await agent.submit(message, session="demo")
    speaker = "Agent: "
    async for event in run.events():
        if event.kind == "output.delta":
            print(speaker + sanitise(event.payload.text, prose=True), end="", flush=True)
            speaker = ""
        elif event.kind == "output.retracted":
            print(" [withdrawn]")
            speaker = "Agent: "
        elif event.kind == "tool.started":
            print(f"  [{event.payload.tool}] running")
        elif event.kind == "approval.requested":
            call = event.payload
            print(f"  [{call.tool}] needs approval for {json.dumps(call.arguments)}")
            await (run.approve(call.call_id) if await approves() else run.reject(call.call_id))
        elif event.kind == "tool.uncertain":
            await run.cancel()  # the demo has nobody to find out what happened
    print()
    await run.result()  # raises if the Run failed
    return run.id


async def approves() -> bool:
    keyboard = Keyboard(Console(sys.stdout, sys.stderr))  # input() would block the event loop
    if keyboard.is_terminal:
        return bool(await keyboard.confirm("  Approve?"))
    print("  There is no terminal, so the demo is approving on the user's behalf.")
    return True


async def replay(path: Path, run_ids: list[str]) -> None:
    print(f"\nThe public events, replayed from {path} with no agent and no model:")
    async with SqliteRepository(path) as runs:
        for run_id in run_ids:
            print(f"  Run {run_id}")
            run = await Run.open(runs, run_id)
            events = [event async for event in run.events()]
            for kind, group in groupby(events, lambda event: event.kind):
                first, *more = group
                print(f"  {first.seq:>5}  {kind}" + (f" x{len(more) + 1}" if more else ""))


async def play_afresh(model: HttpGateway) -> None:
    folder = Path(".demo")
    folder.mkdir(exist_ok=True)
    for old in [*folder.glob("shop.db*"), *folder.glob("runs.db*")]:
        old.unlink()
    async with model:
        await play(model, folder)


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with ExitStack() as stack:
        if name := os.environ.get("PURRA_MODEL"):
            model = from_name(name)
        else:
            print("PURRA_MODEL is not set, so SmolLM2-360M will run on this machine.")
            url = stack.enter_context(local_model.serve())
            model = OpenAIChat(local_model.MODEL, base_url=url, api_key="unused")
        asyncio.run(play_afresh(model))


if __name__ == "__main__":
    try:
        main()
    except (PurraError, local_model.LocalModelError) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
