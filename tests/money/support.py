"""Helpers that the tests of money share."""

from purra import PurraError
from tests.support import journal


class Mortal:
    """One process's link to a store. Once that process has died, every call fails."""

    def __init__(self, store):
        self._store, self._leases = store, []
        self.is_dead, self._commits_left, self._is_last_made = False, None, False

    def die_at_commit(self, number, *, made):
        self._commits_left, self._is_last_made = number, made

    async def expire_leases(self):
        while self._leases:
            await self._store.release(self._leases.pop())

    async def append(self, commit):
        self._check_alive()
        if self._commits_left is not None:
            self._commits_left -= 1
            if self._commits_left == 0:
                if self._is_last_made:
                    await self._store.append(commit)
                self.is_dead = True
        self._check_alive()
        return await self._store.append(commit)

    async def create(self, run):
        self._check_alive()
        return self._note(await self._store.create(run))

    async def claim(self, run_id, lease_s):
        self._check_alive()
        return self._note(await self._store.claim(run_id, lease_s))

    def __getattr__(self, name):
        if not callable(found := getattr(self._store, name)):
            return found

        def unless_dead(*arguments, **options):
            self._check_alive()
            return found(*arguments, **options)

        return unless_dead

    def _note(self, lease):
        self._leases += [lease] if lease else []
        return lease

    def _check_alive(self):
        if self.is_dead:
            raise PurraError("closed", "This process has died.")


async def tree_events(run):
    """Each event of the Run and its sub-agents, as the id of its Run, its kind and its payload."""
    found = []
    for event in await journal(run):
        run_id, payload = run.id, event.payload
        if event.kind == "child.event":
            run_id, payload = payload.child_run_id, payload.event
        found.append((run_id, type(payload).__struct_config__.tag, payload))
    return found


async def payloads(run, kind):
    return [payload for _, its_kind, payload in await tree_events(run) if its_kind == kind]
