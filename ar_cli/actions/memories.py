"""The subcommands of `ar memory`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ar_cli.actions.batches import Batch
from ar_cli.input.signals import run_loop
from ar_cli.output.console import Console
from ar_cli.output.tables import memory_table
from purra import PurraError
from purra.core.values.errors import invalid
from purra.memory import LongTermMemory, Memory
from purra.memory.values import unknown_memory
from purra.operations.wording import count

_LISTED_ON_A_TERMINAL = 100
_NO_MATCH = "No memory matches."


def run_on_memory(db: str, action: Callable[[LongTermMemory], Awaitable[None]]) -> None:
    """Run one subcommand on the long-term memory at `db`, which must exist."""

    async def act() -> None:
        async with LongTermMemory(db, create=False) as store:
            await action(store)

    run_loop(act())


async def has_memories(db: str) -> bool:
    """Whether long-term memory has tables at `db`, even ones that this process cannot read."""
    try:
        async with LongTermMemory(db, create=False):
            return True
    except PurraError as error:
        return error.code != "store_missing"


@dataclass
class Memories:
    """Reads and erases the memories of one owner."""

    store: LongTermMemory
    owner: str
    console: Console
    as_json: bool

    async def list(self, source: str | None, limit: int | None) -> None:
        if limit is None and self.console.is_terminal and not self.as_json:
            limit = _LISTED_ON_A_TERMINAL  # a script that gives no limit expects every memory
        one_more = None if limit is None else limit + 1
        self._print(await self.store.list(self.owner, source=source, limit=one_more), limit)

    async def search(self, query: str, limit: int) -> None:
        self._print(await self.store.search(self.owner, query, limit=limit + 1), limit)

    async def forget_one(self, id: str, *, dry_run: bool) -> None:
        if not id:
            raise invalid("--id must not be empty.")
        if dry_run:
            versions = await self.store.history(self.owner, id)
            self._report_dry_run(versions[-1:])
        elif await self.store.forget(self.owner, id=id):
            self._report(1, dry_run=False)
        else:
            raise unknown_memory(id)

    async def forget_many(self, source: str | None, *, yes: bool, dry_run: bool) -> None:
        """Erase the memories from a source, or with none, all of the owner's."""
        matched = await self.store.list(self.owner, source=source)
        if not matched:
            self.console.note(_NO_MATCH)
        if dry_run:
            self._report_dry_run(matched)
            return
        if matched:
            await self._confirm(matched, source, yes)
        # With --yes it erases even if nothing matches, to finish an erasure that was cut short.
        self._report(await self._erase(source) if matched or yes else 0, dry_run=False)

    async def _confirm(self, shown: Sequence[Memory], source: str | None, yes: bool) -> None:
        """Ask for confirmation, and again if more memories match by then. Exit on a no.

        Erasing only the ids that were shown would rebuild a SQLite file once for each of them.
        """
        batch = Batch(self.console, self.as_json)
        while True:
            question = f"Forget {_count(len(shown))} of {self.owner} for good?"
            await batch.confirm(memory_table(shown), question, yes=yes)
            matched = shown if yes else await self.store.list(self.owner, source=source)
            if set(matched) <= set(shown):
                return
            self.console.note("The memories have changed since they were listed.")
            shown = matched

    async def _erase(self, source: str | None) -> int:
        if source is None:
            return await self.store.forget_all(self.owner)
        return await self.store.forget(self.owner, source=source)

    def _print(self, found: Sequence[Memory], limit: int | None) -> None:
        shown = found[:limit]
        if self.as_json:
            self.console.write_json(shown)
        else:
            self.console.write_lines(memory_table(shown) if shown else [_NO_MATCH])
        if len(found) > len(shown):
            self.console.note(f"There are more than {limit}. Raise --limit to see them.")

    def _report_dry_run(self, matched: Sequence[Memory]) -> None:
        self.console.note_lines(memory_table(matched) if matched else ())
        self._report(len(matched), dry_run=True)

    def _report(self, number: int, *, dry_run: bool) -> None:
        if self.as_json:
            self.console.write_json({"forgotten": number, "dry_run": dry_run})
        else:
            self.console.write_line(f"{'Would forget' if dry_run else 'Forgot'} {_count(number)}.")


def _count(number: int) -> str:
    return count(number, "memory", "memories")
