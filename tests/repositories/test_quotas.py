"""What our stores do with quotas, beyond what the conformance suite asks of any."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import pytest

from purra import Charge, Quota
from purra.process import clock
from purra.repositories import Reservation
from purra.testing.repository_suite.quotas import AT, TEN, charged, reserve, settle, tokens
from purra.testing.repository_suite.steps import COMPLETED, new_run, owned, refused, start
from tests.repositories.processes import race

pytestmark = pytest.mark.usefixtures("no_counts")

LIMITS = "cost", "tokens", "requests"
QUOTAS = [
    Quota("a", per="minute", requests=4),
    Quota("a", per="hour", tokens=300, cost="30"),
    Quota("b", per="hour", cost="12.5"),
]
SECONDS = {"minute": 60, "hour": 3600}


class Model:
    """It keeps every call that was let in, and adds them up afresh for each question."""

    def __init__(self):
        self.open, self.settled, self.refused = {}, [], 0

    def change(self, change):
        call = change.run_id, change.attempt
        self.expire()
        if not isinstance(change, Reservation):
            if reservation := self.open.pop(call, None):
                self.settled.append((reservation, change.charge or reservation.charge))
        elif call not in self.open:
            self.open[call] = change
            if not all(self.fits(quota, change.at) for quota in change.quotas):
                del self.open[call]
                self.refused += 1

    def expire(self):
        for call, it in [*self.open.items()]:
            if it.expires_at and it.expires_at <= clock.now():
                self.settled.append((self.open.pop(call), it.charge))

    def fits(self, quota, at):
        used, reserved = self.counts()[count_of(quota, at)]
        limits = [getattr(quota, name) for name in LIMITS]
        return all(
            most is None or a + b <= most for a, b, most in zip(used, reserved, limits, strict=True)
        )

    def counts(self):
        counts = {}
        reserved = [(it, it.charge) for it in self.open.values()]
        for side, calls in enumerate([self.settled, reserved]):
            for reservation, charge in calls:
                for quota in reservation.quotas:
                    sums = counts.setdefault(count_of(quota, reservation.at), ([0] * 3, [0] * 3))
                    for n, amount in enumerate(amounts(charge)):
                        sums[side][n] += amount
        return counts


def count_of(quota, at):
    return quota.name, quota.per, at - at % SECONDS[quota.per]


def amounts(charge):
    return [Fraction(charge.cost), charge.tokens, charge.requests]


def any_change(chance, run_id):
    attempt = chance.randrange(3)
    charge = Charge(Decimal(chance.randrange(300)) / 100, chance.randrange(40), chance.randrange(3))
    if chance.random() < 0.4:
        return settle(attempt, chance.choice([charge, None]), run_id=run_id)
    quotas = chance.sample(QUOTAS, chance.randint(1, 3))
    at = AT + timedelta(minutes=chance.randrange(4))
    # Each is far from any time to which the test moves the clock, which also ticks.
    expires_at = chance.choice([None, clock.now() + chance.choice([-500, 500, 2500])])
    return reserve(attempt, charge, *quotas, run_id=run_id, at=at, expires_at=expires_at)


@pytest.mark.parametrize("seed", range(2))
async def test_the_counts_are_those_of_a_simple_model(repository, seed, monkeypatch):
    chance, model = random.Random(seed), Model()
    leases = [await start(repository, new_run(name)) for name in "xy"]
    for seq in range(1, 41):
        monkeypatch.setattr(clock, "ahead_s", clock.ahead_s + chance.choice([0, 0, 1000]))
        writes = []
        for lease in leases:
            changes = [any_change(chance, lease.run_id) for _ in range(chance.randrange(4))]
            stale = charged(owned(lease, seq - 1), any_change(chance, lease.run_id))
            unstored = any_change(chance, "unstored")
            writes += (
                repository.append(charged(owned(lease, seq), *changes)),
                repository.append(stale),
            )
            writes.append(repository.change_quotas([unstored]))
            for change in *changes, unstored:
                model.change(change)
        await asyncio.gather(*writes)  # which makes them one batch
        monkeypatch.setattr(clock, "ahead_s", clock.ahead_s + chance.choice([0, 0, 1000]))
        model.expire()
        assert model.counts() == {
            (it.name, it.per, it.starts_at.timestamp()): (amounts(it.used), amounts(it.reserved))
            for it in await repository.list_quotas()
        }
        call = chance.choice(["x", "y", "unstored"]), chance.randrange(3)
        assert await repository.is_reserved(*call) == (call in model.open)
    assert model.refused > 10 and len(model.settled) > 10


async def test_it_keeps_a_hundred_periods_and_any_that_is_open(repository):
    days = [AT + timedelta(days=n) for n in range(105)]
    monthly = Quota(TEN.name, per="month", tokens=10)
    await repository.change_quotas(
        [reserve(0, 1, monthly), settle(0, 1), reserve(0, 0, at=days[1])]
    )
    for some in days[:103], days[103:104], days[104:]:
        await repository.change_quotas(
            [change for day in some for change in (reserve(1, 1, at=day), settle(1, 1))]
        )
    *kept, month = await repository.list_quotas()
    assert [it.starts_at.date() for it in kept] == [day.date() for day in (days[1], *days[5:])]
    assert month.per == "month"


async def test_any_change_sweeps_what_has_expired(repository, monkeypatch):
    await repository.change_quotas([reserve(1, 3, expires_at=clock.now() + 500)])
    with monkeypatch.context() as later:
        later.setattr(clock, "ahead_s", 1000)
        await repository.change_quotas([settle(1, 0, run_id="other")])
    assert await tokens(repository) == (3, 0)  # though the clock is back before its expiry


async def test_the_present_period_goes_by_the_test_clock(repository, monkeypatch):
    await repository.change_quotas([reserve(1, 3)])
    monkeypatch.setattr(clock, "ahead_s", (AT - datetime.now(UTC)).total_seconds())
    assert (await repository.quota_usage(TEN)).reserved.tokens == 3


async def test_a_charge_finer_than_a_unit_leaves_nothing_reserved(repository):
    await repository.change_quotas([reserve(1, Charge(Decimal("1.5e-18")))])
    await repository.change_quotas([settle(1, 0)])
    assert (await repository.quota_usage(TEN, at=AT)).reserved == Charge()


async def test_a_delete_settles_what_its_own_batch_reserved(repository):
    commit = charged(owned(await start(repository), 1, summary=COMPLETED), reserve(1, 3))
    await asyncio.gather(repository.append(commit), repository.delete("run"))
    assert await tokens(repository) == (3, 0)


@pytest.mark.parametrize(
    ("quota", "at"),
    [("a", None), (TEN, 0), (TEN, AT.replace(tzinfo=None)), (TEN, AT.replace(9999, 12, 31))],
)
@pytest.mark.parametrize("location", ["memory"], indirect=True)
async def test_a_bad_question_is_refused(repository, quota, at):
    with refused("invalid_argument"):
        await repository.quota_usage(quota, at=at)


PROCESSES, RUNS, CALLS, LIMIT = 3, 4, 12, 100
# Each Run lists its own choice of quotas in its own order. One of them has room for `LIMIT` calls.
SCRIPT = f"""
    import random, time
    from purra import Quota
    from purra.repositories import open_repository
    from purra.testing.repository_suite.quotas import charged, reserve, settle
    from purra.testing.repository_suite.steps import COMPLETED, new_run, owned, start

    TIGHT = Quota("tight", per="day", tokens={LIMIT})
    WIDE = [Quota(name, per="day", tokens=10**6) for name in "abyz"]

    async def run(store, run_id):
        chance, made = random.Random(run_id), 0
        lease = await start(store, new_run(run_id))
        for n in range(1, {CALLS} + 1):
            quotas = chance.sample([TIGHT, *chance.sample(WIDE, 2)], 3)
            changes = settle(n - 1, 1, run_id=run_id), reserve(n, 1, *quotas, run_id=run_id)
            assert await store.append(charged(owned(lease, n), *changes))
            made += await store.is_reserved(run_id, n)
            # Whichever process comes next sweeps this one.
            call = {{"run_id": f"unstored {{run_id}}", "expires_at": time.time() + 0.003}}
            await store.change_quotas([reserve(n, 1, *chance.sample(WIDE, 4), **call)])
        assert await store.append(owned(lease, {CALLS} + 1, summary=COMPLETED))
        await store.delete(run_id)
        return made

    async def main():
        async with open_repository(path) as store:
            print(flush=True)
            input()
            runs = (run(store, f"{{sys.argv[2]}}.{{n}}") for n in range({RUNS}))
            print(sum(await asyncio.gather(*runs)))

    asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
async def test_racing_processes_fill_a_quota_exactly(repository, location):
    made = await race(SCRIPT, location, PROCESSES)
    totals = {it.name: (it.used + it.reserved).tokens for it in await repository.list_quotas()}
    assert sum(map(int, made)) == totals.pop("tight") == LIMIT
    assert sum(totals.values()) == 2 * LIMIT + 4 * PROCESSES * RUNS * CALLS
