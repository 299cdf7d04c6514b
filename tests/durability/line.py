"""One process's line to a shared store, which a test can break."""

import asyncio

from purra import PurraError

FAULT = "storage_failed", "The store is away."


class Line:
    """While it is cut, calls wait as they do on PostgreSQL, or fail as they do on SQLite."""

    def __init__(self, repository, *, hangs=False):
        self.repository, self.hangs = repository, hangs
        self.up = asyncio.Event()
        self.up.set()
        self.refused = self.answered = 0
        self._traps = []

    def cut(self):
        self.up.clear()

    def mend(self):
        self.up.set()

    def trap(self, kind, *, made, cut=False):
        """Fail the next commit that holds this kind of event, after making it if `made`."""
        self._traps.append((f'"{kind}"'.encode(), made, cut))

    async def append(self, commit):
        await self._pass()
        if not (self._traps and self._traps[0][0] in commit.data):
            return await self.repository.append(commit)
        _, made, cut = self._traps.pop(0)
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
            await self._pass()
            result = await getattr(self.repository, name)(*args, **options)
            self.answered += 1
            return result

        return call

    async def _pass(self):
        if not self.up.is_set():
            self.refused += 1
            if not self.hangs:
                raise PurraError(*FAULT)
            await self.up.wait()
