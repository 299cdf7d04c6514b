"""The one repository, and a record of what it did, when, and for whom."""

import json
import math
import time
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from purra import MemoryRepository
from purra.core.journal.private_events import RunHeartbeat
from purra.core.journal.segments import pack
from purra.core.machine.views import summary
from purra.engine.journals import load
from purra.repositories import Commit
from tests.simulation.process import Process

_STREAMED = ("output.delta", "reasoning.delta", "planning.delta")


@dataclass(eq=False)
class Tenure:
    """One lease, from its grant until it was given up, or was `taken` over by another claim."""

    process: Process
    began: float
    ended: float = math.inf
    taken: bool = False


@dataclass(eq=False)
class Entry:
    """A committed event. `run` and `call` are the scenario's names, and `data` is as stored.

    `tenure` is the lease under which it was committed, if any.
    """

    seq: int
    at: float
    process: Process
    tenure: Tenure | None
    run: str
    call: str | None
    kind: str
    data: dict


class Store:
    def __init__(self, world):
        self._world = world
        self.repository = MemoryRepository()
        self.journals = {}
        self.tenures = {}
        self.acknowledged = []
        self.digest = sha256()
        # From the engine's ids for calls and child Runs to the scenario's names.
        self.names = {}
        # The root and `seq` of each event from a newer version, and since when each process that
        # cannot read those has been unable to.
        self.newer, self.too_old = [], {}
        self._by_token = {}

    def perform(self, process, method, args, options):
        """Carry out one request of a process, at once."""
        result = finish(getattr(self.repository, method)(*args, **options))
        if method == "create" and result:
            new = args[0]
            self.journals[new.run_id], self.tenures[new.run_id] = [], []
            if new.lease_s:
                self._leased(process, result)
            self._committed(process, new.run_id, None, new.data)
        elif method == "append" and result:
            self._appended(process, args[0])
        elif method == "claim" and result:
            self._leased(process, result)
        elif method == "claim_next":
            for lease in result:
                self._leased(process, lease)
        elif method == "release":
            self._released(args[0])
        elif method == "read" and process in self.too_old:
            return [self._as_unknown(args[0], segment) for segment in result]
        return result

    def add_newer_event(self, root):
        """Commit a heartbeat, which changes nothing, to stand for a newer version's command."""
        if root not in self.journals or (tree := finish(load(self.repository, root))).root.ending:
            return False
        data = pack(time.time(), tree.driven_s, [RunHeartbeat()])
        commit = Commit(root, tree.seq, 1, data, None, summary(tree))
        self.newer.append((root, tree.seq + 1))
        return self.perform(self._world.outside, "append", (commit,), {})

    def _as_unknown(self, root, segment):
        if (root, segment.first) not in self.newer:
            return segment
        return replace(segment, data=segment.data.replace(b"run.heartbeat", b"run.unknown"))

    def unreadable_since(self, process, root):
        """The time from which this process could not read the whole journal, or infinity."""
        times = [self.journals[root][seq - 1].at for it, seq in self.newer if it == root]
        return max(min(times, default=math.inf), self.too_old.get(process, math.inf))

    def latest(self, root, **fields):
        """The last entry of a journal that has these values."""
        for entry in reversed(self.journals[root]):
            if all(getattr(entry, name) == value for name, value in fields.items()):
                return entry
        return None

    def _leased(self, process, lease):
        world, tenures = self._world, self.tenures[lease.run_id]
        taken = bool(tenures) and tenures[-1].ended == math.inf
        if taken:
            tenures[-1].ended, tenures[-1].taken = world.now, True
            world.count("outcome", "takeover")
        tenures.append(Tenure(process, world.now))
        self._by_token[lease.run_id, lease.token] = tenures[-1]
        world.log(f"{'takes over' if taken else 'leases'} {lease.run_id}", process)

    def _released(self, lease):
        tenure = self._by_token[lease.run_id, lease.token]
        if tenure.ended == math.inf:
            tenure.ended = self._world.now
            self._world.log(f"releases {lease.run_id}", tenure.process)

    def _appended(self, process, commit):
        root = commit.run_id
        self._committed(process, root, self._by_token.get((root, commit.token)), commit.data)
        if commit.summary and commit.summary.status != "running":
            for tenure in self.tenures[root][-1:]:
                tenure.ended = min(tenure.ended, self._world.now)

    def _committed(self, process, root, tenure, data):
        world, journal = self._world, self.journals[root]
        self.digest.update(data)
        first = len(journal)
        for event in json.loads(data)[2]:
            run = root
            if event["kind"] == "child.event":
                run, event = self.names[event["child_run_id"]], event["event"]
            self._learn_names(event)
            call = self.names.get(event.get("call_id"))
            seq = len(journal) + 1
            journal.append(Entry(seq, world.now, process, tenure, run, call, event["kind"], event))
        entries = journal[first:]
        world.log(f"commits {root} #{first + 1}: {', '.join(map(_describe, entries))}", process)
        world.faults.committed(process, entries)

    def _learn_names(self, event):
        if event["kind"] == "model.completed":
            for call in event.get("calls", ()):
                (self.names[call["call_id"]],) = json.loads(call["arguments"]).values()
        elif event["kind"] == "child.started":
            self.names[event["child_run_id"]] = self.names[event["call_id"]]


def _describe(entry):
    if entry.kind in _STREAMED:
        return "delta"
    subject = entry.call or (entry.run if "/" in entry.run else None)
    details = [it for it in (subject, entry.data.get("code")) if it]
    return f"{entry.kind}({' '.join(details)})" if details else entry.kind


def finish(coroutine):
    """The result of a coroutine that waits for nothing, such as a call to a MemoryRepository."""
    try:
        while True:
            assert coroutine.send(None) is None, "it waits for a future"
    except StopIteration as stop:
        return stop.value
