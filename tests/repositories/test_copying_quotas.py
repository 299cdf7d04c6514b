"""Moving a store does not reset its quotas."""

from datetime import timedelta
from decimal import Decimal

from purra import Charge, MemoryRepository, Quota
from purra.operations.copying import copy_runs
from purra.testing.repository_suite.quotas import AT, TEN, reserve, settle, tokens
from tests.repositories.plain import PlainRepository


async def counts(repository):
    return [(it.per, it.starts_at, it.used + it.reserved) for it in await repository.list_quotas()]


async def test_counts_arrive_once_and_what_was_reserved_is_used(repository, no_counts):
    source, monthly = MemoryRepository(), Quota("tenant", per="month", cost="5")
    await source.change_quotas(
        [
            reserve(1, 1, TEN, monthly),
            reserve(2, Charge(Decimal("0.25"), 3, 1), TEN, monthly),
            reserve(3, 4, at=AT - timedelta(days=1)),
            settle(1, Charge(Decimal("7.5"), 2**64, 1)),
        ]
    )
    before = await source.list_quotas()
    for _ in range(2):
        await copy_runs(source, repository)
        assert await counts(repository) == await counts(source)
        assert {it.reserved for it in await repository.list_quotas()} == {Charge()}
    assert await source.list_quotas() == before


async def test_a_repeat_adds_what_is_missing_and_lowers_nothing():
    source, target = MemoryRepository(), MemoryRepository()
    await source.change_quotas([reserve(1, 2)])
    await copy_runs(source, target)
    await source.change_quotas([reserve(2, Charge(tokens=1, requests=1))])
    await target.change_quotas([reserve(1, 5), settle(1, 5)])
    await copy_runs(source, target)
    assert (await target.quota_usage(TEN, at=AT)).used == Charge(tokens=7, requests=1)


async def test_a_store_with_no_quotas_may_be_the_source_or_the_target():
    ours = MemoryRepository()
    await ours.change_quotas([reserve(1, 2)])
    await copy_runs(ours, PlainRepository())
    await copy_runs(PlainRepository(), ours)
    assert await tokens(ours) == (0, 2)
