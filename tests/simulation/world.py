"""What the parts of one history share, and the record that they keep for the checks."""

import logging
import math
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from purra import PurraError
from tests.simulation import checks, releases
from tests.simulation.agents import build_agent
from tests.simulation.faults import Faults
from tests.simulation.features import add_erasures, add_host_features, add_money, add_undos
from tests.simulation.hooks import HostHooks, InjectedError
from tests.simulation.loop import START_S, Loop
from tests.simulation.process import Process
from tests.simulation.provider import Provider
from tests.simulation.races import Races
from tests.simulation.releases import MISMATCHES
from tests.simulation.scenario import Scenario
from tests.simulation.store import Store
from tests.simulation.tools import Ledger


@dataclass
class Work:
    """A stretch of time in which a process really worked on the named call or Run."""

    name: str
    process: Process
    began: float
    ended: float = math.inf


class World:
    """A history of Agents. `workflows/world.py` overrides the parts that a Workflow changes."""

    # As the Agent's own `deps`, it is no tenant's.
    tenant = None
    checks, checks_meanwhile = checks.CHECKS, checks.MEANWHILE
    first_release, next_release = releases.first_release, releases.next_release
    rescue_release, build = releases.rescue_release, build_agent

    def __init__(self, seed, eager):
        self.seed = seed
        self.random = Random(seed)
        self.scenario = self.new_scenario()
        self.loop = Loop(self._loop_error, eager)
        self.loop.now += self.scenario.begins_s
        self.processes = []
        # The store, the network and the faults run here, where nothing goes wrong.
        self.outside = self.loop.process = self.new_process("world")
        self.store = self.new_store()
        self.provider = Provider(self)
        self.ledger = Ledger(self)
        self.hooks = HostHooks(self)
        self.faults = Faults(self)
        self.races = Races(self)
        # A process that starts runs the last of these.
        self.releases = [self.first_release()]
        self.services = []
        self.work = []
        # What hosts asked for and were told.
        self.submitted, self.refused = {}, {}
        self.decisions, self.seen, self.retried = [], [], []
        self.sent, self.forked, self.pages, self.undo_requests = [], [], [], []
        self.invocations = []
        self.lines, self.failures, self.totals = [], [], Counter()
        # How long each journal was when it was last compared with `pending()`.
        self.audited = {}
        # For each Run that could be claimed when last looked at: its state, and since when.
        self.claimable = {}
        # When each process last logged that it could not drive a Run.
        self.passed_over_at = {}
        self.is_closing = self.over = False

    def new_scenario(self):
        scenario = Scenario(self.random, self.seed)
        for add in add_host_features, add_undos, add_money, add_erasures:
            add(scenario, self.seed)
        return scenario

    def new_store(self):
        return Store(self)

    @property
    def now(self):
        return self.loop.now

    def new_process(self, name):
        process = Process(self.loop, name, pid=len(self.processes) + 1)
        self.processes.append(process)
        return process

    def chance(self, probability):
        return self.random.random() < probability

    @contextmanager
    def working(self, name):
        work = Work(name, self.loop.process, self.now)
        self.work.append(work)
        try:
            yield work
        finally:
            work.ended = min(work.ended, self.now)

    def log(self, text, process=None):
        if not self.over:
            name = (process or self.loop.process).name
            self.lines.append(f"{self.now - START_S:10.4f}  {name:<9} {text}")

    def count(self, group, name):
        if not self.over:
            self.totals[group, name] += 1

    def fail(self, check, text):
        if not self.over:
            self.failures.append((check, text))
            self.log(f"FAILED {check}: {text}", self.outside)

    def logged(self, record):
        """Take a record from the engine's log, where only injected errors are expected."""
        error = record.exc_info[1] if record.exc_info else None
        self.log(f"logs: {record.getMessage()}")
        if record.getMessage().startswith("Passed over"):
            self.passed_over_at[self.loop.process] = self.now
        arguments = record.args if isinstance(record.args, tuple) else ()
        errors = [it for it in (error, *arguments) if isinstance(it, BaseException)]
        if arguments[:1] == ("on_pending",):  # which is given up on if it hangs
            errors = [it for it in errors if not isinstance(it, TimeoutError)]
        if self.store.deleted:  # which a former owner learns of only when it next commits
            errors = [it for it in errors if getattr(it, "code", None) != "unknown_run"]
        # A close waits only one lease for a claim that the store has yet to answer.
        if self.now - self.loop.process.closed_at > self.scenario.lease_s:
            errors = [it for it in errors if getattr(it, "code", None) != "closed"]
        unexpected = [it for it in errors if not _is_injected(it)]
        if unexpected or record.levelno >= logging.ERROR:
            self._loop_error(record.getMessage(), unexpected[0] if unexpected else error)

    def _loop_error(self, message, error):
        frames = traceback.extract_tb(error.__traceback__)[-3:] if error else []
        place = " > ".join(frame.name for frame in frames)
        self.fail("no unexpected error", f"{message}: {error!r} in {place}")


def _is_injected(error):
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_injected, error.exceptions))
    if isinstance(error, PurraError) and "since the hook on_result raised" in error.message:
        return True  # a workflow cannot be given a result that was withheld
    if isinstance(error, PurraError):
        return error.code in ("storage_failed", "lease_lost", "run_too_new", *MISMATCHES)
    # The engine logs a `reconcile` that outlasts its tool's timeout with an error of its own.
    return isinstance(error, InjectedError) or type(error).__name__ == "_TimedOut"
