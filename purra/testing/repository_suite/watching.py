"""Notices of commits. A store may merge or repeat them, but must not lose the last."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from purra.repositories import RunRepository, Segment
from purra.testing.repository_suite.steps import (
    WAITING,
    decision,
    journal,
    new_run,
    owned,
    start,
    store,
    until,
)


class _Listener:
    def __init__(self) -> None:
        self.notices: list[tuple[int, Segment | None]] = []

    def __call__(self, seq: int, segment: Segment | None) -> None:
        self.notices.append((seq, segment))

    async def wait_for(self, seq: int = 0) -> None:
        await until(f"a notice of event {seq}", lambda: any(n >= seq for n, _ in self.notices))


@contextmanager
def listening(repository: RunRepository, run_id: str | None = "run") -> Iterator[_Listener]:
    listener = _Listener()
    unwatch = repository.watch(run_id, listener)
    try:
        yield listener
    finally:
        unwatch()


class Watching:
    async def test_every_listener_hears_of_each_commit(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        with listening(repository) as a, listening(peer) as b, listening(peer) as c:
            for handle, commit in (repository, owned(lease, 1)), (peer, decision(2)):
                for listener in a, b, c:
                    listener.notices.clear()
                assert await handle.append(commit)
                for listener in a, b, c:
                    await listener.wait_for(commit.after + 1)

    async def test_the_last_of_a_burst_is_heard(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        with listening(peer) as listener:
            for after in range(1, 30):
                assert await repository.append(owned(lease, after))
            await listener.wait_for(30)

    async def test_a_notice_carries_only_what_was_committed(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease, other = await start(repository), await start(repository, new_run("other"))
        with listening(repository) as listener:
            assert not await repository.append(owned(lease, 0, b"stale"))
            assert await repository.append(owned(other, 1, b"another Run's"))
            assert await repository.append(owned(lease, 1, count=2))
            assert await repository.append(decision(1))
            await listener.wait_for(4)
        committed = await journal(peer)
        for seq, segment in listener.notices:
            assert segment is None or (segment in committed and seq == segment.last)

    async def test_a_listener_that_left_hears_no_more(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        with listening(peer) as stayed:
            with listening(peer) as left:
                pass
            left.notices.clear()
            assert await repository.append(owned(lease, 1))
            await stayed.wait_for(2)
        assert left.notices == []

    async def test_watching_starts_again_after_everyone_left(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        for after in 1, 2, 3:
            with listening(peer) as listener:
                assert await repository.append(owned(lease, after))
                await listener.wait_for(after + 1)

    @pytest.mark.parametrize("cause", ["create", "decision", "release"])
    async def test_workers_hear_that_a_run_is_free(
        self, repository: RunRepository, peer: RunRepository, cause: str
    ) -> None:
        lease = await start(repository)
        await store(repository, new_run("waiting"), WAITING)
        with listening(peer, None) as listener:
            if cause == "create":
                await start(repository, new_run("queued", lease_s=None))
            elif cause == "decision":
                assert await repository.append(decision(2, run_id="waiting"))
            else:
                await repository.release(lease)
            await listener.wait_for()
