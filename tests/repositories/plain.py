"""A user's repository, as written for release 0.1."""

from purra import RunInfo
from purra.repositories import Commit, Head, MemoryRepository, NewRun, Summary


def only(kind, value, fields):
    return kind(**{name: getattr(value, name) for name in fields.split()})


class PlainRepository:
    """Has only the methods of 0.1, and keeps only its fields."""

    def __init__(self):
        self._inner = MemoryRepository()
        self._configs = set()

    async def list_runs(
        self, *, status=None, agent=None, session=None, prefix=None, limit=100, after=None
    ):
        page = await self._inner.list_runs(
            status=status, agent=agent, session=session, prefix=prefix, limit=limit, after=after
        )
        fields = "run_id agent session status created_at updated_at last_seq"
        return [only(RunInfo, info, fields) for info in page]

    async def pending(self):
        return await self._inner.pending()

    async def delete(self, run_id):
        await self._inner.delete(run_id)

    async def aclose(self):
        await self._inner.aclose()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self.aclose()

    async def create(self, run):
        self._configs.add(run.config)
        fields = "run_id agent config session binding count data lease_s at"
        return await self._inner.create(only(NewRun, run, fields))

    async def append(self, commit):
        summary = commit.summary and only(
            Summary, commit.summary, "status pending transcript whole"
        )
        events = commit.run_id, commit.after, commit.count, commit.data
        return await self._inner.append(Commit(*events, commit.token, summary, commit.at))

    async def read(self, run_id, after):
        return await self._inner.read(run_id, after)

    async def head(self, run_id):
        return only(Head, await self._inner.head(run_id), "seq status lease_left_s")

    async def history(self, run_id):
        return await self._inner.history(run_id)

    async def claim(self, run_id, lease_s):
        return await self._inner.claim(run_id, lease_s)

    async def claim_next(self, agent, lease_s, *, limit, skip_configs):
        configs = self._configs.intersection(skip_configs)  # it knows nothing of ids there
        return await self._inner.claim_next(agent, lease_s, limit=limit, skip_configs=configs)

    async def renew(self, lease, lease_s):
        await self._inner.renew(lease, lease_s)

    async def release(self, lease):
        await self._inner.release(lease)

    def watch(self, run_id, listener):
        return self._inner.watch(run_id, listener)
