"""Seeded trees of Runs under `max_cost`, judged by the bill of a provider that counts for itself.

A seed is a session of a few Runs, which are steered, canceled, crashed, retried, forked and
deleted. Run it at any size with `python -m tests.money.trees --help`.
"""

import argparse
import asyncio
import logging
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

from purra import Budgets, MemoryRepository, PurraError, Run
from tests.money.cast import Cast, yield_to_loop
from tests.money.provider import total
from tests.money.support import Mortal, tree_events

# The kinds of event whose Runs are counted, to show what the seeds have covered.
FEATURES = {
    "child.started": "with sub-agents",
    "planning.completed": "with a plan",
    "context.compacted": "with a compaction",
    "context.gathered": "with gathered material",
    "answer.requested": "with a blank reply",
    "output.refused": "with a refused answer",
    "message.read": "steered",
    "model.paused": "with a repeated call",
    "model.switched": "with a fallback",
    "setup.completed": "with a setup",
    "run.reconfigured": "with a change of price",
    "run.continued": "that are retries",
    "run.rewound": "that are forks",
}
# These would mean that the trial, or the engine, is broken.
UNEXPECTED_CODES = {"internal_error", "journal_damaged", "gateway_error", "price_unknown"}


@dataclass
class Summary:
    counts: Counter = field(default_factory=Counter)
    # The highest share of a ceiling that a bill has reached.
    closest: Fraction = Fraction()
    faults: list = field(default_factory=list)

    def add(self, other):
        self.counts.update(other.counts)
        self.closest = max(self.closest, other.closest)
        self.faults += other.faults


class Play:
    """One seed."""

    def __init__(self, seed):
        self.rng, self.summary = random.Random(seed), Summary()
        self.cast, self.store = Cast(self.rng), MemoryRepository()
        self.session = "chat" if self.cast.chance(0.8) else None
        self.crashes = self.cast.chance(0.3)
        self._link = self._agent = None
        # The ceiling of the latest Run, and where the bill stood when that was given. A retry with
        # no budgets of its own has only what is left of it.
        self._ceiling, self._ceiling_from = None, 0

    async def run(self):
        ended = []
        await self._start_process()
        try:
            for number in range(self.rng.randint(1, 5)):
                start = len(self.cast.bill)
                run = await self._begin(f"run{number}", ended)
                was_disturbed = await self._see_through(run.id)
                run = await Run.open(self.store, run.id)
                ended.append(snapshot := await run.snapshot())
                await self._audit(run, snapshot, self.cast.bill[start:], was_disturbed)
        finally:
            await self._agent.aclose()
        for count in await self.store.list_quotas():
            assert count.reserved.requests == 0, "a call is still reserved"
        return self.summary

    async def _start_process(self):
        if self._agent:
            await self._agent.aclose()
            await self._link.expire_leases()
        self._link = Mortal(self.store)
        self._agent = self.cast.agent(self._link)

    async def _begin(self, run_id, ended):
        cast, agent = self.cast, self._agent
        last = ended[-1] if ended else None
        if last and last.status != "completed" and cast.chance(0.6):
            budgets = self._new_budgets() if cast.chance(0.5) else None
            return await agent.retry(last.run_id, budgets=budgets)
        if last and cast.chance(0.15):
            options = {"input": cast.message()} if cast.chance(0.5) else {}
            options |= {"session": f"branch {run_id}"} if self.session and cast.chance(0.3) else {}
            self.session = options.get("session", self.session)
            return await agent.fork(last.run_id, budgets=self._new_budgets(), **options)
        if last and cast.chance(0.25):
            await self.store.delete(ended.pop(self.rng.randrange(len(ended))).run_id)
            self.summary.counts["Runs after a deletion"] += 1
        return await agent.submit(
            cast.message(),
            run_id=run_id,
            session=self.session,
            budgets=self._new_budgets(),
            max_generation_tokens=self.rng.choice([None, None, None, 2000]),
        )

    def _new_budgets(self):
        self._ceiling, self._ceiling_from = self.cast.amount(1.5, 400), len(self.cast.bill)
        return Budgets(None, max_model_calls=40, max_cost=self._ceiling)

    async def _see_through(self, run_id):
        """Act as the host until the Run has ended. Returns whether it crashed or was canceled."""
        cast, rng, crashes, commands = self.cast, self.rng, 0, []
        plans = {cast.asked + rng.randint(1, 6): "steer" for _ in range(rng.choice([0, 0, 1, 2]))}
        plans |= {cast.asked + rng.randint(1, 8): "cancel"} if cast.chance(0.1) else {}

        async def command(name):
            await yield_to_loop(rng.randrange(8))
            with suppress(PurraError):  # the Run has ended, or the process has died
                await (run.cancel() if name == "cancel" else run.steer(cast.message()))

        async def on_call():
            if name := plans.get(cast.asked):
                commands.append(asyncio.create_task(command(name)))

        cast.on_call = on_call
        while True:
            if self.crashes and crashes < 3 and cast.chance(0.7):
                self._link.die_at_commit(rng.randint(1, 16), made=cast.chance(0.5))
            try:
                run = await self._agent.resume(run_id)
                await run.wait()
            except PurraError:
                if not self._link.is_dead:
                    raise
            await asyncio.gather(*commands)
            self._link.die_at_commit(None, made=False)
            if not self._link.is_dead:
                break
            crashes += 1
            await self._agent.aclose()
            if cast.chance(0.3):
                cast.change_prices()
            await self._start_process()
        self.summary.counts["Runs that crashed"] += crashes > 0
        return crashes > 0 or (await run.snapshot()).status == "canceled"

    async def _audit(self, run, snapshot, bill, was_disturbed):
        counts, usage, ceiling = self.summary.counts, snapshot.usage, Fraction(self._ceiling)
        billed, cost, estimated = total(bill), Fraction(usage.cost), Fraction(usage.estimated_cost)
        under_the_ceiling = total(self.cast.bill[self._ceiling_from :])
        assert under_the_ceiling <= ceiling, "the bill has passed max_cost"
        assert cost <= billed <= cost + estimated, "the bill is outside cost and its estimate"
        assert cost + estimated <= ceiling, "the Run's own charge has passed max_cost"
        is_exact = not was_disturbed and all(it.was_delivered for it in bill)
        assert not is_exact or (cost, estimated) == (billed, 0), "the bill is not usage.cost"
        assert not snapshot.error or snapshot.error.code not in UNEXPECTED_CODES, snapshot.error
        events = await tree_events(run)
        check_each_call(events)
        check_own_caps(events, self.cast)
        self.summary.closest = max(self.summary.closest, under_the_ceiling / ceiling)
        counts["model calls"] += len(bill)
        counts["model calls billed but cut off"] += sum(not it.was_delivered for it in bill)
        facts = {
            "": True,
            snapshot.status: True,
            "stopped for money": snapshot.error and "max_cost" in snapshot.error.message,
            "whose bill had to equal usage.cost": is_exact and bill,
            "within 1% of the ceiling": under_the_ceiling > ceiling * 99 / 100,
            "that crossed a tier": any(it.is_in_a_tier for it in bill),
            "that read a cache": any(it.usage.cached_input_tokens for it in bill),
            "with a presentation": any(it.request.purpose == "presentation" for it in bill),
            "with a repair": any(getattr(it, "invalid", None) for _, _, it in events),
            "with nested sub-agents": set(parents_of(events).values()) - {run.id},
        } | {FEATURES[kind]: True for _, kind, _ in events if kind in FEATURES}
        counts.update(f"Runs {name}".strip() for name, is_so in facts.items() if is_so)


def check_each_call(events):
    """A wrong bound seldom shows in the total, since most calls are far from the ceiling."""
    started = {it.attempt: it for _, kind, it in events if kind == "model.started"}
    for _, kind, it in events:
        if kind in ("model.completed", "model.failed") and it.usage:
            call = started[it.attempt]
            assert it.usage.input_tokens + call.limit <= call.bound.tokens, "input above its bound"
            assert it.cost <= call.bound.cost, "cost above its bound"


def parents_of(events):
    """The id of the Run that started each child. A retry's inherited children are left out."""
    askers = {
        call.call_id: run_id
        for run_id, kind, it in events
        if kind == "model.completed"
        for call in it.calls
    }
    started = (it for _, kind, it in events if kind == "child.started")
    return {it.child_run_id: askers[it.call_id] for it in started if it.call_id in askers}


def check_own_caps(events, cast):
    names = {it.child_run_id: it.agent for _, kind, it in events if kind == "child.started"}
    parents = parents_of(events)
    charged = Counter()
    for run_id, kind, it in events:
        while kind in ("model.completed", "model.failed") and run_id in parents:
            charged[run_id] += Fraction(it.cost or 0)
            run_id = parents[run_id]
    for run_id, amount in charged.items():
        cap = cast.cap_of(names[run_id])
        assert cap is None or amount <= Fraction(cap), "a sub-agent has passed its own max_cost"


def play(seeds):
    summary = Summary()
    for seed in seeds:
        try:
            summary.add(asyncio.run(asyncio.wait_for(Play(seed).run(), 60)))
        except Exception as error:
            summary.faults.append((seed, error, traceback.format_exc()))
    return summary


def _play_quietly(seeds):
    logging.disable()
    summary = play(seeds)
    summary.faults = [(seed, repr(error), trace) for seed, error, trace in summary.faults]
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"seeds": 1000, "first": 0, "jobs": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, summary, began = parser.parse_args(), Summary(), time.monotonic()
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(options.jobs) as pool:
        for part in pool.map(_play_quietly, [seeds[i : i + 50] for i in range(0, len(seeds), 50)]):
            summary.add(part)
    for name, count in sorted(summary.counts.items()):
        print(f"{name}: {count}")
    print(f"closest bill: {float(summary.closest):.6%} of max_cost")
    print(f"seeds: {len(seeds)}, in {time.monotonic() - began:.0f} s")
    print(f"seeds that failed: {len(summary.faults)}")
    for error, count in Counter(error for _, error, _ in summary.faults).most_common(10):
        seed = next(seed for seed, it, _ in summary.faults if it == error)
        print(f"  {count}, such as seed {seed}: {error:.200}")
    if summary.faults:
        sys.exit(summary.faults[0][2])


if __name__ == "__main__":
    main()
