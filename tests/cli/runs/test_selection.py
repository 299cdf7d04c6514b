"""Finding Runs and pending items, on our own stores and on one that has no labels."""

import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from purra import MemoryRepository, PurraError
from purra.operations.listing import list_page
from purra.operations.pending_items import ItemSelection, pending_page
from purra.operations.selection import Selection, each_run, page_of_runs
from purra.repositories import Commit, NewRun, Summary
from tests.cli.runs.fleet import add

STATUSES = "running", "waiting", "completed", "failed", "canceled"


class Plain:
    """Lists only what `RunRepository` demands."""

    def __init__(self, inner):
        self._inner, self.read, self.head = inner, inner.read, inner.head

    async def list_runs(
        self, *, status=None, agent=None, session=None, prefix=None, limit=100, after=None
    ):
        found = await self._inner.list_runs(
            status=status, agent=agent, session=session, prefix=prefix, limit=limit, after=after
        )
        return [replace(it, usage=None, error_code=None, labels={}) for it in found]

    async def pending(self):
        return await self._inner.pending()


async def shuffled_store(dice):
    """Runs whose times tie, and disagree with the order in which they were stored."""
    runs = MemoryRepository()
    for number in range(dice.randrange(40)):
        new = NewRun(
            run_id=f"r{number}",
            agent="a",
            config="c",
            session=None,
            binding=None,
            count=1,
            data=b"[]",
            lease_s=None,
            at=1e9 + dice.randrange(5),
        )
        await runs.create(new)
        assert await runs.append(
            Commit(new.run_id, 1, 1, b"[]", None, Summary(dice.choice(STATUSES)))
        )
    return runs


async def test_pages_of_several_statuses_skip_and_repeat_nothing():
    for seed in range(150):
        dice = random.Random(seed)
        runs, limit = await shuffled_store(dice), dice.randint(1, 8)
        selection = Selection(statuses=tuple(dice.sample(STATUSES, dice.randint(2, 4))))
        left = [it.run_id for it in await runs.list_runs() if it.status in selection.statuses]
        after = None
        while page := [it.run_id for it in await page_of_runs(runs, selection, limit, after)]:
            assert sorted(page) == sorted(left[:limit]), seed
            left, after = left[limit:], page[-1]
        assert left == [], seed


async def test_a_walk_goes_on_when_the_run_that_marks_its_place_is_deleted(monkeypatch):
    monkeypatch.setattr("purra.operations.selection._PAGE", 2)
    runs = MemoryRepository()
    await add(runs, dict(zip("abcde", ["email", "fail"] * 3, strict=False)))
    seen = []
    async for info in each_run(runs, Selection(statuses=("failed", "completed"))):
        seen.append(info.run_id)
        if info.run_id == "d":
            await runs.delete("d")
    assert seen == [*"edcba"]


async def test_a_store_with_no_labels_serves_all_other_filters():
    inner = MemoryRepository()
    await add(inner, {"a": "pay", "b": "fail"})
    between = datetime.now(UTC)
    await add(inner, {"c": "pay", "d": "Oslo fail", "e": "pay", "f": "email"})
    runs, selection = Plain(inner), Selection(statuses=("failed", "waiting"), since=between)
    page, has_more = await list_page(runs, selection, 3, None)
    assert ([it.info.run_id for it in page], has_more) == ([*"edc"], False)
    assert (page[1].info.error_code, page[1].info.usage.input_tokens) == ("quota_exceeded", 1000)
    items, has_more = await pending_page(runs, ItemSelection(tool="pay"), 1, "b")
    assert ([it.run_id for it in items], has_more) == (["c"], True)
    for listing in (
        list_page(runs, Selection(labels={"a": "b"}), 1, None),
        pending_page(runs, ItemSelection(labels={"a": "b"}), 1, None),
    ):
        with pytest.raises(PurraError) as caught:
            await listing
        assert caught.value.code == "capability_missing"
