"""Times the pages of `ar ui` on a large store, and on two long Runs.

    python -m benchmarks.inspector [--runs 100000] [--events 5000] [sqlite] [postgres]

`ar ui` runs in a process of its own, and is started anew for each repeat, so that it remembers
nothing. "Sent" is the time until a page's last byte has come over loopback. "Drawn" is the time
until Chromium, if it is installed, has loaded the page and drawn a frame. Each page is checked.
PostgreSQL is a throwaway server on loopback, with its default settings.
"""

import argparse
import asyncio
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import httpx
from playwright.async_api import Browser, async_playwright

from benchmarks import fleet
from purra import Agent, Budgets, tool
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call
from tests.servers import OFFLINE_CHROMIUM, Postgres

LIST_MS, RUN_MS = 200, 1000
# A model call and a tool call store this many events together.
_EVENTS_IN_A_TURN = 5
_DRAWN = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)


class Page(NamedTuple):
    """`marker` is text that it must have, `count` times."""

    path: str
    marker: str
    count: int
    target_ms: int


@tool(policy="read")
async def look_up(order: int) -> dict[str, object]:
    return {"order": order, "status": "shipped", "notes": "Left with a neighbour. " * 8}


async def store_long_runs(location: str, events: int) -> dict[str, Page]:
    turns = events // _EVENTS_IN_A_TURN
    scripts = {
        # The pause gives each delta a commit of its own, as a real model's pace does.
        "deltas": [
            [part for _ in range(events) for part in ("word ", lambda: asyncio.sleep(1e-3))]
        ],
        "calls": [*(call("look_up", order=number) for number in range(turns)), "Done."],
    }
    async with open_repository(location) as repository:
        for name, script in scripts.items():
            options = {"repository": repository, "response_presentation": "direct"}
            async with Agent(ScriptedModel(script), tools=[look_up], **options) as agent:
                budgets = Budgets(None, max_model_calls=None)
                snapshot = await (await agent.submit("Go", run_id=name, budgets=budgets)).wait()
                assert snapshot.status == "completed" and snapshot.last_seq >= events
    calls = f"A Run of {turns:,} tool calls"
    return {
        f"A Run of {events:,} deltas": Page("/run?id=deltas", "word ", events, RUN_MS),
        calls: Page("/run?id=calls", 'class="use"', min(turns, 499), RUN_MS),
        f"{calls}: its timeline": Page(
            "/run/timeline?id=calls", "<line ", min(2 * turns + 4, 250), RUN_MS
        ),
        f"{calls}: its last request": Page(
            f"/run/request?id=calls&attempt={turns + 1}", "shipped", turns, RUN_MS
        ),
    }


def lists(members: list[fleet.Member]) -> dict[str, Page]:
    filters = {
        "no filter": "",
        "a status": "status=failed",
        "two statuses": "status=failed&status=waiting",
        "an agent": "agent=triage",
        "a rare label": "label=tenant=small",
        "status, agent, label and time": "status=failed&agent=desk&label=tenant=a&since=2020-01-01",
        "a deep page": f"after={members[len(members) // 10].run_id}",
        "two common labels, never together": "label=tenant=a&label=region=us",
    }
    return {
        f"Runs: {name}": Page(f"/?{query}", '<tr id="run-', 0 if "never" in name else 50, LIST_MS)
        for name, query in filters.items()
    }


async def sqlite(members: list[fleet.Member]) -> AsyncIterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        await fleet.fill_sqlite(f"{folder}/runs.db", members, journals=True)
        yield f"{folder}/runs.db"


async def postgres(members: list[fleet.Member]) -> AsyncIterator[str]:
    with Postgres() as server:
        dsn = server.new_database()
        await fleet.fill_postgres(dsn, members, analysed_at=len(members), journals=True)
        server.sql("CHECKPOINT")  # so that no flush is timed
        yield dsn


@asynccontextmanager
async def serving(location: str) -> AsyncIterator[str]:
    """A new `ar ui`, and the link that it prints."""
    command = "-c", "import ar_cli; ar_cli.main()", "ui", "--db", location, "--port", "0"
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.DEVNULL}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, **pipes)
    try:
        yield re.search(r"http://\S+", (await process.stdout.readline()).decode())[0]
    finally:
        process.terminate()
        await process.communicate()


@asynccontextmanager
async def signed_in(location: str) -> AsyncIterator[httpx.AsyncClient]:
    async with serving(location) as link:
        origin = link.partition("/?")[0]
        async with httpx.AsyncClient(base_url=origin, trust_env=False, timeout=120) as http:
            await http.get(link)
            yield http


async def time_sending(location: str, pages: dict[str, Page]) -> dict[str, float]:
    taken = {}
    async with signed_in(location) as http:
        for name, page in pages.items():
            began = time.perf_counter()
            reply = await http.get(page.path)
            taken[name] = (time.perf_counter() - began) * 1000
            assert reply.status_code == 200 and reply.text.count(page.marker) == page.count, name
    return taken


async def time_drawing(browser: Browser, location: str, pages: dict[str, Page]) -> dict[str, float]:
    taken = {}
    async with serving(location) as link, await browser.new_context() as context:
        await context.request.get(link, max_redirects=0)
        # No page may begin to count its totals, which would slow the next one.
        await context.add_init_script("window.fetch = () => new Promise(() => {})")
        tab, origin = await context.new_page(), link.partition("/?")[0]
        await tab.goto(f"{origin}/static/icon.svg")  # which starts the tab's process
        for name, page in pages.items():
            assert (await tab.goto(origin + page.path)).ok, name
            taken[name] = await tab.evaluate(_DRAWN)
    return taken


async def time_totals(location: str, runs: int) -> float:
    """The seconds that the server takes to count every Run, over the list's updates."""
    async with signed_in(location) as http:
        began, text = time.perf_counter(), "Counting"
        while "Counting" in text:
            text = (await http.get("/", headers={"Purra-Live": "none"})).text
        assert f"<dd>{runs:,}</dd>" in text
        return time.perf_counter() - began


async def measure(databases: list[str], runs: int, events: int, repeats: int) -> None:
    members, totals = fleet.fleet(runs), {}
    columns = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        browser = None
        if path := shutil.which("chromium"):
            chromium = (await stack.enter_async_context(async_playwright())).chromium
            browser = await chromium.launch(
                executable_path=path, args=[*OFFLINE_CHROMIUM, "--disable-gpu"]
            )
        for database in databases:
            async for location in DATABASES[database](members):
                pages = lists(members) | await store_long_runs(location, events)
                for _ in range(repeats):
                    found = {"sent": await time_sending(location, pages)}
                    if browser:
                        found["drawn"] = await time_drawing(browser, location, pages)
                    for kind, taken in found.items():
                        for name, milliseconds in taken.items():
                            columns[f"{database}, {kind}"][name].append(milliseconds)
                totals[database] = await time_totals(location, runs + 2)

    print(f"Median ms of {repeats}, with {runs:,} Runs stored.\n")
    print(f"| Page | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, page in pages.items():
        cells = [cell(statistics.median(it[name]), page.target_ms) for it in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")
    print()
    for database, seconds in totals.items():
        print(f"On {database}, the totals of all Runs take {seconds:.1f} s, after the list.")


def cell(milliseconds: float, target_ms: int) -> str:
    return f"{milliseconds:.0f}{' **missed**' if milliseconds >= target_ms else ''}"


DATABASES = {"sqlite": sqlite, "postgres": postgres}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure the pages of ar ui on a large store.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=list(DATABASES))
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=5_000, help="of each long Run")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(arguments)
    if set(options.databases) - set(DATABASES):
        parser.error("the databases are sqlite and postgres")
    if options.runs <= fleet.SMALLEST or options.runs % fleet.SMALLEST:
        parser.error(f"--runs must be a multiple of {fleet.SMALLEST:,}, and above it")
    if options.repeats < 1 or options.events < _EVENTS_IN_A_TURN:
        parser.error(f"--repeats must be above 0, and --events at least {_EVENTS_IN_A_TURN}")
    asyncio.run(measure(options.databases, options.runs, options.events, options.repeats))


if __name__ == "__main__":
    main()
