"""Compares the time of a page of `list_runs` or `pending` in a small store and in a large one.

    python -m benchmarks.listings [--small 10000] [--large 1000000] [sqlite] [postgres]

The two stores are asked in turn, and each page is checked. PostgreSQL is a throwaway server on
loopback, with its default settings. The large stores need 4 GB in the temporary folder.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import AsyncIterator

from benchmarks import fleet
from benchmarks.fleet import Member, Question
from purra import RunRepository
from purra.repositories import open_repository
from tests.servers import Postgres

TARGET = 2
# A question that is slow is repeated for only this long.
PATIENCE_S = 2

Fleets = list[list[Member]]
# A column's title, and where the small and the large store are.
Setting = tuple[str, list[str]]
# A question as it is put to one store, and the ids of its answer.
Form = tuple[Question, list[str]]


async def sqlite(fleets: Fleets) -> AsyncIterator[Setting]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{n}.db" for n in range(len(fleets))]
        for path, members in zip(paths, fleets, strict=True):
            await fleet.fill_sqlite(path, members)
        yield "SQLite", paths


async def postgres(fleets: Fleets) -> AsyncIterator[Setting]:
    """Stale statistics are from when the store was half its size, and lack the new label.

    The server may plan a prepared statement for each call, or once for all, so both are forced.
    """
    with Postgres() as server:
        dsns = [server.new_database() for _ in fleets]
        for dsn, members in zip(dsns, fleets, strict=True):
            await fleet.fill_postgres(dsn, members, analysed_at=len(members) // 2)
        for statistics, statement in ("stale", "SELECT"), ("fresh", "VACUUM ANALYZE"):
            for dsn in dsns:
                server.sql(statement, dsn)
            server.sql("CHECKPOINT")  # so that no flush is timed
            for plans in "custom", "generic":
                forced = [f"{dsn}?plan_cache_mode=force_{plans}_plan" for dsn in dsns]
                yield f"PostgreSQL, {statistics}, {plans}", forced


async def compare(stores: list[RunRepository], forms: list[Form], repeats: int) -> list[float]:
    """The least milliseconds that each store takes, since other work only ever adds time."""
    for store, (question, answer) in zip(stores, forms, strict=True):
        assert [it.run_id for it in await question.ask(store)] == answer, question
    times: list[list[float]] = [[] for _ in stores]
    give_up = time.perf_counter() + PATIENCE_S
    for repeat in range(repeats):
        for store, (question, _), taken in zip(stores, forms, times, strict=True):
            began = time.perf_counter()
            await question.ask(store)
            taken.append(time.perf_counter() - began)
        if repeat >= 2 and time.perf_counter() > give_up:
            break
    return [min(taken) * 1000 for taken in times]


async def measure(databases: list[str], sizes: list[int], repeats: int) -> None:
    fleets = [fleet.fleet(size) for size in sizes]
    asked: dict[str, list[Form]] = {}
    for members in fleets:
        for name, question in (fleet.questions(members) | fleet.SEARCHES).items():
            asked.setdefault(name, []).append((question, question.answer(members)))
    columns: dict[str, dict[str, list[float]]] = {}
    for database in databases:
        async for title, (small, large) in DATABASES[database](fleets):
            async with open_repository(small) as first, open_repository(large) as second:
                columns[title] = {
                    name: await compare([first, second], forms, repeats)
                    for name, forms in asked.items()
                }

    print(f"Least ms with {sizes[0]:,} Runs and with {sizes[1]:,}, and their ratio.\n")
    print(f"| Page | Items | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for name, forms in asked.items():
        items = " and ".join(dict.fromkeys(str(len(answer)) for _, answer in forms))
        cells = [cell(*figures[name]) for figures in columns.values()]
        print(f"| {name} | {items} | {' | '.join(cells)} |")


def cell(small: float, large: float) -> str:
    ratio = large / small
    return f"{small:.2f}, {large:.2f}: {ratio:.2f}{' **missed**' if ratio > TARGET else ''}"


DATABASES = {"sqlite": sqlite, "postgres": postgres}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure listings in a small and a large store.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=list(DATABASES))
    parser.add_argument("--small", type=int, default=10_000, help="its Runs, of which a tenth wait")
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=101)
    options = parser.parse_args(arguments)
    sizes = [options.small, options.large]
    if set(options.databases) - set(DATABASES):
        parser.error("the databases are sqlite and postgres")
    if options.repeats < 1 or any(size < 1 or size % fleet.SMALLEST for size in sizes):
        parser.error(f"each size must be a multiple of {fleet.SMALLEST:,}, and --repeats above 0")
    asyncio.run(measure(options.databases, sizes, options.repeats))


if __name__ == "__main__":
    main()
