"""Workers share a monthly cap and a limit of tokens a minute, and are killed as they go.

The provider's own ledger must never pass either. Run it at any size with
`python -m tests.chaos.quotas --help`.
"""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

from purra import Run
from purra.core.journal.private_events import RunHeartbeat
from purra.engine import commanding
from purra.repositories import open_repository
from tests.chaos import quotas_worker
from tests.chaos.command_line import run_trial
from tests.chaos.processes import python
from tests.chaos.worker import lines
from tests.money.support import tree_events

# If nothing has moved for this long, the rest are stranded. It outlasts a sleep for a new minute.
PATIENCE_S = 90
# For each Run. The cap pays for about four fifths of the work, which takes four minutes of room.
CAP, TOKENS_A_MINUTE = Decimal("0.003"), 140


@dataclass(frozen=True)
class Amount:
    cost: Fraction = Fraction()
    tokens: int = 0

    @classmethod
    def of(cls, charge):
        return cls(Fraction(charge.cost), charge.tokens)

    def __add__(self, other):
        return Amount(self.cost + other.cost, self.tokens + other.tokens)

    def __le__(self, other):
        return self.cost <= other.cost and self.tokens <= other.tokens


class QuotaTrial:
    """With `skip`, the clock jumps ahead whenever every Run is asleep, so no minute is real."""

    def __init__(self, folder, db, *, runs, workers=4, seed=1, skip=False, most_calls=100):
        self.folder, self.db, self.runs, self.workers = folder, db, runs, workers
        self.seed, self.skip, self.most_calls = seed, skip, most_calls
        self.cap, self.rate = quotas_worker.quotas(CAP * runs, TOKENS_A_MINUTE * runs)
        self.ahead_s = 0

    async def run(self):
        began, now = time.monotonic(), datetime.now(UTC)
        # A new month would bring a new cap, which the work that is left would not reach.
        self.put_clock_on(0 if (now + timedelta(hours=1)).month == now.month else 3600)
        async with open_repository(self.db) as repository:
            async with quotas_worker.build(self.folder, repository, ()) as agent:
                for number in range(self.runs):
                    text = f"run{number} {'価格' * (number % 40)}"
                    await agent.submit(text, run_id=f"run{number}", start=False)
            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(self.work(it)) for it in range(self.workers)]
                await self.wait_for_the_end(repository)
                for task in workers:
                    task.cancel()
            seconds = round(time.monotonic() - began, 1)
            figures, faults = await self.audit(repository)
        return figures | {"seconds": seconds}, faults

    def put_clock_on(self, seconds):
        self.ahead_s += seconds
        (self.folder / "next").write_text(str(self.ahead_s))
        (self.folder / "next").replace(self.folder / "ahead")

    async def work(self, number):
        limits = self.cap.cost, self.rate.tokens, self.most_calls
        arguments = self.folder, self.db, f"{self.seed}/{number}", *limits
        process = await python("quotas_worker", *arguments, start_new_session=True)
        try:
            assert await process.wait() == 0, "a worker died of its own accord"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):  # asyncio may have just reaped it
                    os.killpg(process.pid, signal.SIGKILL)
            await process.communicate(b"")

    async def wait_for_the_end(self, repository):
        last_state, moved_at = None, time.monotonic()
        while time.monotonic() - moved_at < PATIENCE_S:
            if not (unended := await repository.list_runs(status="running", limit=sys.maxsize)):
                return
            if (state := [(it.run_id, it.last_seq) for it in unended]) != last_state:
                last_state, moved_at = state, time.monotonic()
            if self.skip:
                await self.skip_if_all_sleep(repository, unended)
            await asyncio.sleep(0.1 if self.skip else 1)

    async def skip_if_all_sleep(self, repository, unended):
        if all(it.wake_at for it in unended):
            last = max(it.wake_at.timestamp() for it in unended)
            self.put_clock_on(max(0, last - time.time()))
            for it in unended:  # the store's timers go by the system's clock, but any command wakes
                await commanding.commit_command(repository, it.run_id, heartbeat)

    async def audit(self, repository):
        minutes, months, billed_calls = self.read_ledger()
        counts = await repository.list_quotas()
        used = {(it.name, it.starts_at): Amount.of(it.used) for it in counts}
        totals = {
            quota: sum((it for (name, _), it in used.items() if name == quota), Amount())
            for quota in ("cap", "rate")
        }
        infos = await repository.list_runs(limit=sys.maxsize)
        least, most, seen = await self.read_journals(repository, infos, billed_calls)
        endings = Counter(it.error_code or it.status for it in infos)
        billed = {("rate", at): it for at, it in minutes.items()}
        billed |= {("cap", at): it for at, it in months.items()}
        faults = {
            "minutes billed past the limit": sum(
                it.tokens > self.rate.tokens for it in minutes.values()
            ),
            "months billed past the cap": sum(it.cost > self.cap.cost for it in months.values()),
            "counts past their limit": sum(
                it.tokens > self.rate.tokens if name == "rate" else it.cost > self.cap.cost
                for (name, _), it in used.items()
            ),
            "counts below the ledger": sum(
                not it <= used.get(period, Amount()) for period, it in billed.items()
            ),
            "the two quotas disagree": int(totals["cap"] != totals["rate"]),
            "the count disagrees with the journals": int(not least <= totals["cap"] <= most),
            "calls still reserved": sum(it.reserved.requests for it in counts),
            "calls never settled": seen["unsettled"],
            "billed calls that no journal has": seen["unknown"],
            "Runs that ended otherwise, or not at all": (
                self.runs - endings["completed"] - endings["shared_quota_spent"]
            ),
        }
        fullest = max(it.tokens for it in minutes.values()) / self.rate.tokens
        figures = {
            "Runs completed": endings["completed"],
            "Runs stopped by the cap": endings["shared_quota_spent"],
            "calls billed": billed_calls.total(),
            "workers killed": len(lines(self.folder / "kills")),
            "dead attempts": seen["died"],
            "dead attempts that were billed": seen["died and billed"],
            "sleeps for a new minute": seen["spent rate"],
            "minutes": len(minutes),
            "fullest minute, as billed": f"{fullest:.2%}",
            "cap, as billed": self.of_cap(max(it.cost for it in months.values())),
            "cap, as counted": self.of_cap(totals["cap"].cost),
            "cap, by the journals": f"{self.of_cap(least.cost)} to {self.of_cap(most.cost)}",
        }
        return figures, faults

    def of_cap(self, cost):
        return f"{float(cost / Fraction(self.cap.cost)):.2%}"

    def read_ledger(self):
        minutes, months, calls = defaultdict(Amount), defaultdict(Amount), Counter()
        for at, run_id, turn, tokens, cost in map(str.split, lines(self.folder / "ledger")):
            minute = datetime.fromtimestamp(float(at) // 60 * 60, UTC)
            minutes[minute] += (amount := Amount(Fraction(cost), int(tokens)))
            months[minute.replace(day=1, hour=0, minute=0)] += amount
            calls[run_id, int(turn)] += 1
        return minutes, months, calls

    async def read_journals(self, repository, infos, billed_calls):
        """The least and the most that the store can have counted.

        A dead attempt that reached the provider counts its bound. One that did not may never have
        been reserved, and its journal cannot tell.
        """
        least, most, seen, unmatched = Amount(), Amount(), Counter(), billed_calls.copy()
        for info in infos:
            open_calls, dead, turn = {}, defaultdict(list), 0
            for _, kind, event in await tree_events(await Run.open(repository, info.run_id)):
                if kind == "model.started":
                    open_calls[event.attempt] = Amount.of(event.bound)
                elif kind in ("model.completed", "model.failed", "quota.refused"):
                    bound = open_calls.pop(event.attempt)
                if kind == "model.completed":
                    tokens = event.usage.input_tokens + event.usage.generation_tokens
                    least += (amount := Amount(Fraction(event.cost), tokens))
                    most += amount
                    unmatched[info.run_id, turn] -= 1
                    turn += bool(event.calls)
                elif kind == "model.failed" and event.died:
                    dead[turn].append(bound)
                elif kind == "quota.refused" and event.is_spent:
                    seen[f"spent {event.quota.name}"] += 1
            seen["unsettled"] += len(open_calls)
            for turn, bounds in dead.items():
                sent = sorted(bounds, key=lambda it: it.tokens)[: unmatched[info.run_id, turn]]
                least, most = sum(sent, least), sum(bounds, most)
                unmatched[info.run_id, turn] -= len(sent)
                seen.update({"died": len(bounds), "died and billed": len(sent)})
        seen["unknown"] = sum(map(abs, unmatched.values()))
        return least, most, seen


def heartbeat(tree):
    return [RunHeartbeat()] if tree.status == "running" else []


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"runs": 2000, "workers": 4, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--skip", action="store_true", help="skip the waits for a new minute")
    run_trial(QuotaTrial, parser)


if __name__ == "__main__":
    main()
