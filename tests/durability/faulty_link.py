"""One process's connection to a shared store, which a test can cut and restore."""

import asyncio

from purra import PurraError

FAULT = "storage_failed", "The store is unreachable."


class FaultyLink:
    """While it is cut, calls wait as they do on PostgreSQL, or fail as they do on SQLite."""

    def __init__(self, repository, *, hangs=False):
        self.repository, self.hangs = repository, hangs
        self.up = asyncio.Event()
        self.up.set()
        self.refused = self.answered = 0
        self._commit_faults = []

    def cut(self):
        self.up.clear()

    def restore(self):
        self.up.set()

    def fail_commit(self, kind, *, made, cut=False):
        """Fail the next commit that holds this kind of event, after making it if `made`."""
        self._commit_faults.append((f'"{kind}"'.encode(), made, cut))

    async def append(self, commit):
        await self._wait_or_fail()
        if not (self._commit_faults and self._commit_faults[0][0] in commit.data):
            return await self.repository.append(commit)
        _, made, cut = self._commit_faults.pop(0)
        if made:
            assert await self.repository.append(commit)
        if cut:
            self.cut()
        self.refused += 1
        raise PurraError(*FAULT)

    def watch(self, run_id, listener):
        return self.repository.watch(run_id, lambda *it: self.up.is_set() and listener(*it))

    def __getattr__(self, name):
        async def call(*args, **options):
            await self._wait_or_fail()
            result = await getattr(self.repository, name)(*args, **options)
            self.answered += 1
            return result

        return call

    async def _wait_or_fail(self):
        if not self.up.is_set():
            self.refused += 1
            if not self.hangs:
                raise PurraError(*FAULT)
            await self.up.wait()
