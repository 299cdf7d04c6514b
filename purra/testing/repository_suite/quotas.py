"""Quotas: what is reserved and settled, in which period, and with which commits."""

import asyncio
import decimal
import time
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Protocol

import pytest
from msgspec.structs import replace

from purra.core.values.quotas import Charge, Period, Quota, QuotaChange, QuotaUsage
from purra.repositories import Commit, Reservation, RunRepository, Settlement, SupportsQuotas
from purra.testing.repository_suite.steps import (
    COMPLETED,
    LONG_S,
    decision,
    new_run,
    owned,
    refused,
    start,
    until,
)

# A fixed time, so that no period ends during a test.
AT = datetime(2096, 2, 29, 23, 58, 30, tzinfo=UTC)
TEN = Quota("tenant", per="day", tokens=10)


class Store(RunRepository, SupportsQuotas, Protocol):
    pass


def reserve(
    attempt: int,
    charge: Charge | int,
    *quotas: Quota,
    run_id: str = "run",
    at: datetime = AT,
    expires_at: float | None = None,
) -> Reservation:
    """A reservation in `TEN`, unless it is given quotas. A number is a charge of tokens."""
    return Reservation(
        run_id=run_id,
        attempt=attempt,
        quotas=quotas or (TEN,),
        charge=Charge(tokens=charge) if isinstance(charge, int) else charge,
        at=at.timestamp(),
        expires_at=expires_at,
    )


def settle(attempt: int, charge: Charge | int | None, *, run_id: str = "run") -> Settlement:
    charge = Charge(tokens=charge) if isinstance(charge, int) else charge
    return Settlement(run_id=run_id, attempt=attempt, charge=charge)


def charged(commit: Commit, *changes: QuotaChange) -> Commit:
    return replace(commit, quota_changes=changes)


async def tokens(repository: Store, quota: Quota = TEN, at: datetime = AT) -> tuple[int, int]:
    """The tokens used, and the tokens reserved."""
    usage = await repository.quota_usage(quota, at=at)
    return usage.used.tokens, usage.reserved.tokens


class Reservations:
    async def test_it_says_that_it_keeps_quotas(self, repository: Store) -> None:
        assert repository.supports_quotas is True

    async def test_a_call_reserves_its_bound_and_settles_at_what_it_used(
        self, repository: Store, peer: Store
    ) -> None:
        bound, used = Charge(Decimal("0.25"), 8, 1), Charge(Decimal("0.1"), 3, 1)
        await repository.change_quotas([reserve(1, bound)])
        usage = await peer.quota_usage(TEN, at=AT)
        assert (usage.used, usage.reserved) == (Charge(), bound)
        assert await peer.is_reserved("run", 1)
        assert not await peer.is_reserved("run", 2) and not await peer.is_reserved("other", 1)
        await peer.change_quotas([settle(1, used)])
        usage = await repository.quota_usage(TEN, at=AT)
        assert (usage.used, usage.reserved) == (used, Charge())
        assert not await repository.is_reserved("run", 1)

    @pytest.mark.parametrize("limit", ["cost", "tokens", "requests"])
    async def test_a_limit_may_be_reached_but_not_passed(
        self, repository: Store, peer: Store, limit: str
    ) -> None:
        quota = Quota("tenant", per="day", **{limit: 10})  # type: ignore[arg-type]
        calls = [reserve(n, Charge(Decimal(n), n, n), quota) for n in (4, 5, 2, 1)]
        await repository.change_quotas([calls[0], settle(4, None), *calls[1:]])
        assert [await peer.is_reserved("run", n) for n in (5, 2, 1)] == [True, False, True]
        assert await tokens(peer) == (4, 6)

    async def test_a_reservation_is_made_in_all_of_its_quotas_or_in_none(
        self, repository: Store, peer: Store
    ) -> None:
        one, other = Quota("a", per="day", tokens=100), Quota("z", per="hour", tokens=100)
        await repository.change_quotas([reserve(1, 11, one, TEN, other)])
        assert not await peer.is_reserved("run", 1)
        assert [await tokens(peer, it) for it in (one, TEN, other)] == [(0, 0)] * 3
        await repository.change_quotas([reserve(1, 10, one, TEN, other)])
        assert [await tokens(peer, it) for it in (one, TEN, other)] == [(0, 10)] * 3
        await repository.change_quotas([settle(1, 7)])
        assert [await tokens(peer, it) for it in (one, TEN, other)] == [(7, 0)] * 3

    async def test_each_reservation_is_held_to_its_own_limit(self, repository: Store) -> None:
        wider = Quota(TEN.name, per=TEN.per, tokens=20)
        await repository.change_quotas([reserve(1, 12, wider), reserve(2, 1), reserve(3, 8, wider)])
        assert [await repository.is_reserved("run", n) for n in (1, 2, 3)] == [True, False, True]

    async def test_repeating_a_change_does_nothing(self, repository: Store, peer: Store) -> None:
        for handle, charge in (repository, 3), (peer, 4):
            await handle.change_quotas([reserve(1, charge)])
        assert await tokens(peer) == (0, 3)
        for handle, charge in (repository, 2), (peer, 1):
            await handle.change_quotas([settle(1, charge), settle(2, charge)])
        assert await tokens(peer) == (2, 0)

    async def test_a_settlement_may_pass_a_limit_by_any_amount(self, repository: Store) -> None:
        await repository.change_quotas([reserve(1, 1), reserve(2, 1)])
        for attempt in 1, 2:
            await repository.change_quotas([settle(attempt, Charge(Decimal(10**30), 2**64))])
        await repository.change_quotas([reserve(3, 0)])
        used, reserved = await tokens(repository)
        assert (used > 10**18, reserved) == (True, 0)  # a store may stop counting above any limit
        assert not await repository.is_reserved("run", 3)

    async def test_sums_are_exact_in_any_decimal_context(
        self, repository: Store, peer: Store
    ) -> None:
        quota = Quota("tenant", per="day", cost="100000000000.000000000000000002")
        least, most = Charge(Decimal("1e-18")), Charge(Decimal("100000000000.000000000000000001"))
        with decimal.localcontext(prec=2):
            for change in reserve(1, most, quota), settle(1, None), reserve(2, least, quota):
                await repository.change_quotas([change])
            await repository.change_quotas([reserve(3, least, quota)])
            usage = await peer.quota_usage(quota, at=AT)
        assert (usage.used, usage.reserved) == (most, least)

    async def test_an_expired_reservation_is_used_at_its_charge(
        self, repository: Store, peer: Store
    ) -> None:
        async def has_expired() -> bool:
            return not await peer.is_reserved("run", 1)

        soon, late = time.time() + 0.05, time.time() + LONG_S
        calls = [reserve(1, 3, expires_at=soon), reserve(2, 4, expires_at=late)]
        await repository.change_quotas(calls)
        await until("the reservation to expire", has_expired)
        assert await tokens(peer) == (3, 4)
        assert await peer.list_quotas() == [await peer.quota_usage(TEN, at=AT)]
        await repository.change_quotas([settle(1, 0), reserve(3, 4), settle(2, 1)])
        assert await tokens(peer) == (4, 0)


class Periods:
    @pytest.mark.parametrize(
        ("per", "since"),
        [("minute", (29, 23, 59)), ("hour", (29, 23)), ("day", (29,)), ("month", (1,))],
    )
    async def test_each_period_has_a_count_of_its_own(
        self, repository: Store, peer: Store, per: Period, since: tuple[int]
    ) -> None:
        quota, march = Quota("tenant", per=per, tokens=10), datetime(2096, 3, 1, tzinfo=UTC)
        before = (march - timedelta(milliseconds=1)).astimezone(timezone(timedelta(hours=5)))
        await repository.change_quotas([reserve(1, 10, quota, at=before)])
        await repository.change_quotas([reserve(2, 9, quota, at=march), settle(1, 6)])
        assert await peer.quota_usage(quota, at=before) == QuotaUsage(
            name="tenant",
            per=per,
            starts_at=datetime(2096, 2, *since, tzinfo=UTC),
            resets_at=march,
            used=Charge(tokens=6),
        )
        assert await tokens(peer, quota, march) == (0, 9)

    async def test_an_unused_quota_is_empty_in_the_present_period(self, repository: Store) -> None:
        before = datetime.now(UTC)
        usage = await repository.quota_usage(TEN)
        assert usage.starts_at <= datetime.now(UTC) and before < usage.resets_at
        assert (usage.used, usage.reserved) == (Charge(), Charge())
        assert await repository.list_quotas() == []

    async def test_counts_are_listed_by_name_then_per_then_time(
        self, repository: Store, peer: Store
    ) -> None:
        later = AT + timedelta(days=1)
        counts: list[tuple[str, Period, datetime]] = [
            ("Z", "month", AT),
            ("a", "day", AT),
            ("a", "day", later),
            ("a", "hour", AT),
            ("é '\"", "day", AT),
        ]
        for n, (name, per, at) in reversed([*enumerate(counts)]):
            await repository.change_quotas([reserve(n, n, Quota(name, per=per, tokens=9), at=at)])
        listed = [(it.name, it.per, it.reserved.tokens) for it in await peer.list_quotas()]
        assert listed == [(name, per, n) for n, (name, per, _) in enumerate(counts)]

    async def test_a_period_with_an_open_reservation_is_kept(self, repository: Store) -> None:
        await repository.change_quotas([reserve(0, 0)])
        days = [reserve(n, 1, at=AT + timedelta(days=n)) for n in range(1, 150)]
        await repository.change_quotas([it for day in days for it in (day, settle(day.attempt, 1))])
        await repository.change_quotas([settle(0, 5)])
        assert await tokens(repository) == (5, 0)


class Commits:
    async def test_a_commit_makes_its_changes_in_order(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start(repository)
        assert await repository.append(charged(owned(lease, 1), reserve(1, 10)))
        assert await repository.append(charged(owned(lease, 2), settle(1, 2), reserve(2, 8)))
        assert await tokens(peer) == (2, 8)
        changes = reserve(3, 1), settle(2, 1), reserve(4, 7), settle(4, 3), settle(3, 1)
        assert await peer.append(charged(decision(3, COMPLETED), *changes))
        assert await tokens(repository) == (6, 0)

    async def test_the_events_are_appended_though_there_is_no_room(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start(repository)
        assert await repository.append(charged(owned(lease, 1), reserve(1, 11)))
        assert ((await peer.head("run")).seq, await peer.is_reserved("run", 1)) == (2, False)

    async def test_a_commit_that_is_not_appended_changes_nothing(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start(repository)
        call = reserve(1, 1), settle(1, 1)
        for commit in charged(owned(lease, 1), *call), charged(decision(2), *call):
            assert [await it.append(commit) for it in (repository, peer)] == [True, False]
        await repository.release(lease)
        with refused("lease_lost"):
            await repository.append(charged(owned(lease, 3), *call))
        with refused("unknown_run"):
            await repository.append(charged(decision(1, run_id="none"), *call))
        assert await tokens(peer) == (2, 0)

    async def test_deleting_a_run_gives_nothing_back_and_settles_what_is_open(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start(repository)
        changes = reserve(1, 5), settle(1, 2), reserve(2, 3), reserve(2, 1, run_id="other")
        assert await repository.append(charged(owned(lease, 1, summary=COMPLETED), *changes))
        await peer.delete("run")
        assert await tokens(repository) == (5, 1)
        assert not await repository.is_reserved("run", 2)

    async def test_racing_commits_never_pass_a_limit(self, repository: Store, peer: Store) -> None:
        quotas = TEN, Quota("provider", per="minute", tokens=100)

        async def call(n: int) -> bool:
            handle, run_id = (repository, peer)[n % 2], f"run {n}"
            lease = await start(handle, new_run(run_id))
            change = reserve(1, 1, *(quotas[::-1] if n % 2 else quotas), run_id=run_id)
            assert await handle.append(charged(owned(lease, 1), change))
            return await handle.is_reserved(run_id, 1)

        assert sum(await asyncio.gather(*map(call, range(30)))) == 10
        assert [await tokens(peer, it) for it in quotas] == [(0, 10)] * 2

    async def test_racing_changes_to_one_call_count_once(
        self, repository: Store, peer: Store
    ) -> None:
        for attempt in range(5):
            for change in reserve(attempt, 2), settle(attempt, 1):
                await asyncio.gather(*(it.change_quotas([change]) for it in (repository, peer)))
        assert await tokens(peer) == (5, 0)
