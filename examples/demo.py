"""`make demo`: a refund whose worker is killed just after it has paid, and is still paid once.

It uses the model that PURRA_MODEL names, or else starts a small one on this machine.
"""

import asyncio
import json
import os
import shlex
import signal
import sys
import sysconfig
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from pathlib import Path

from ar_cli.input.keyboard import Keyboard
from ar_cli.output.console import Console
from ar_cli.output.sanitise import sanitise
from examples import local_model
from examples.shop import Order, Shop
from examples.support_desk import support_agent
from purra import Agent, PurraError, Run, SqliteRepository
from purra.models import HttpGateway, OpenAIChat, from_name

MakeModel = Callable[[], HttpGateway]

TURNS = ["Where is my order A1001?", "Please refund it."]


class CrashingShop(Shop):
    def pay_back(self, order: Order, reference: str) -> None:
        """Die at the worst moment: the money has gone, and the journal does not know."""
        super().pay_back(order, reference)
        os.kill(os.getpid(), signal.SIGKILL)


def work(make_model: MakeModel, folder: Path) -> None:
    """The worker process."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    agent = support_agent(make_model(), CrashingShop(folder / "shop.db"))
    asyncio.run(agent.replace(repository=SqliteRepository(folder / "runs.db"), lease_s=3).work())


async def play(make_model: MakeModel, folder: Path) -> None:
    shop = Shop(folder / "shop.db")
    worker = get_context("spawn").Process(target=work, args=(make_model, folder), daemon=True)
    async with (
        make_model() as model,
        SqliteRepository(folder / "runs.db") as runs,
        support_agent(model, shop).replace(repository=runs) as agent,
    ):
        worker.start()
        try:
            run_ids = [await take_turn(agent, message, worker, shop) for message in TURNS]
        finally:
            worker.kill()
    await replay(folder / "runs.db", run_ids)
    print("\nThe ledger:")
    for order_id, cents in shop.refunds():
        print(f"  {order_id}  ${cents / 100:.2f}")
    print(f"Refunds in the ledger: {len(shop.refunds())}")


async def take_turn(agent: Agent[str], message: str, worker: BaseProcess, shop: Shop) -> str:
    """Leave the Run to the worker, and take it over if the worker dies."""
    print(f"\nCustomer: {message}")
    run = await agent.submit(message, session="demo", start=False)
    shown = asyncio.create_task(show(run))
    while worker.is_alive() and not shown.done():
        await asyncio.wait([shown], timeout=0.1)
    if not shown.done():
        print(f"  ** The worker has died, of signal {-(worker.exitcode or 0)}.", end=" ")
        print(f"It had paid {len(shop.refunds())} refund, and recorded no result.")
        print("  ** Resuming in another process, which checks the ledger before paying again.")
        await (await agent.resume(run.id)).result()
    await shown
    return run.id


async def show(run: Run[str]) -> None:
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
        elif event.kind == "tool.completed":
            print(f"  [{event.payload.tool}] done")
        elif event.kind == "approval.requested":
            call = event.payload
            print(f"  [{call.tool}] needs approval for {json.dumps(call.arguments)}")
            # run.reject would let the model carry on, and the small one only asks again.
            await (run.approve(call.call_id) if await approves() else run.cancel())
        elif event.kind == "tool.uncertain":
            await run.cancel()  # the demo has nobody to find out what happened
        elif event.kind == "run.canceled":
            print("  The Run was canceled.")
            return
    print()
    await run.result()  # raises if the Run failed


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


def page_command(folder: Path) -> str:
    """It gives the path of our `ar`, since the one on PATH is usually the system's archiver."""
    program = Path(sysconfig.get_path("scripts"), "ar")
    if program.is_relative_to(Path.cwd()):
        program = program.relative_to(Path.cwd())
    return shlex.join([str(program), "ui", "--db", str(folder / "runs.db")])


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    folder = Path(".demo")
    folder.mkdir(exist_ok=True)
    for old in [*folder.glob("shop.db*"), *folder.glob("runs.db*")]:
        old.unlink()
    with ExitStack() as stack:
        make_model: MakeModel
        if name := os.environ.get("PURRA_MODEL"):
            make_model = partial(from_name, name)
        else:
            print("PURRA_MODEL is not set, so SmolLM2-360M will run on this machine.")
            url = stack.enter_context(local_model.serve())
            make_model = partial(OpenAIChat, local_model.MODEL, base_url=url, api_key="unused")
        asyncio.run(play(make_model, folder))
    print(f"\nTo see these Runs in your browser:\n  {page_command(folder)}")


if __name__ == "__main__":
    try:
        main()
    except (PurraError, local_model.LocalModelError) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
