"""The one repository, and a record of what it did, when, and for whom."""

import json
import math
import time
from dataclasses import dataclass
from hashlib import sha256

from msgspec import to_builtins
from msgspec.structs import replace

from purra import MemoryRepository, PurraError
from purra.core.journal.private_events import RunHeartbeat
from purra.core.journal.segments import one_by_one, pack
from purra.core.machine.views import summary
from purra.engine.journals import load
from purra.repositories import Commit
from tests.repositories.plain import PlainRepository
from tests.simulation import deletions
from tests.simulation.features import add_fork, add_undo_call
from tests.simulation.process import Process
from tests.simulation.quotas import reservations_in
from tests.simulation.releases import Custody
from tests.simulation.scenario import Call

_STREAMED = ("output.delta", "reasoning.delta", "planning.delta")
_ENDS_A_LEASE = [("put_to_sleep", True), ("join_session", False)]


@dataclass(eq=False)
class Tenure:
    """One lease, from its grant until it was given up, or was `taken` over by another claim."""

    run_id: str
    process: Process
    began: float
    ended: float = math.inf
    taken: bool = False


@dataclass(eq=False)
class Entry:
    """A committed event. `run` and `call` are the scenario's names, and `data` is as stored.

    `tenure` is the lease under which it was committed, if any. `run_id` is the stored Run, which
    for a retry is not `run`, and `seq` counts through all the Runs of the lineage.
    """

    run_id: str
    seq: int
    at: float
    process: Process
    tenure: Tenure | None
    run: str
    call: str | None
    kind: str
    data: dict


class Store:
    """A Run and its retries have one name in the scenario, and are recorded as one lineage.

    A fork has a name, a script and a record of its own. An undo has a name and a record, and so has
    each retry of one, since that is planned afresh.
    """

    def __init__(self, world):
        self._world = world
        is_plain = "plain store" in world.scenario.features
        self.repository = PlainRepository() if is_plain else MemoryRepository()
        # By the name of each lineage.
        self.journals, self.tenures, self.run_ids, self.custody = {}, {}, {}, {}
        # The entries of each stored Run, by its id.
        self.runs = {}
        self.acknowledged = []
        self.digest = sha256()
        # From the engine's ids for calls and Runs to the scenario's names.
        self.names = {}
        # The Run's id and own `seq` of each event from a newer version, and since when each
        # process that cannot read those has been unable to.
        self.newer, self.too_old = [], {}
        self._by_token = {}
        # The arguments that the model gave each call, and the texts that each lineage began with.
        self.arguments, self.inputs = {}, {}
        # For the text of each message, the entries that brought it in: there should be one.
        self.messages = {}
        # All the bytes that it was given to keep.
        self.kept = []
        # The reservations that it found room for, by their Run's id and their attempt.
        self.reserved = {}
        # By the name of each undo, its `run.undoing`. By its id and a call's, that call's name.
        self.undo_plans, self._undo_calls = {}, {}
        self.deleted = {}

    def perform(self, process, method, args, options):
        """Carry out one request of a process, at once."""
        if method == "delete":
            return self._delete(process, args[0])
        if method == "create" and args[0].run_id in self.deleted:
            raise self._refuse_reuse(process, args[0])
        result = finish(getattr(self.repository, method)(*args, **options))
        if method == "create" and result:
            self._created(process, args[0], result)
        elif method == "append" and result:
            self._appended(process, args[0])
        elif method == "change_quotas":
            self._note_reservations(args[0])
        elif method == "claim" and result:
            self._leased(process, result)
        elif method == "claim_next":
            for lease in result:
                self._leased(process, lease)
            if result and not options["skip_configs"]:
                self._check_priorities(result)
        elif method == "release" or (method, result) in _ENDS_A_LEASE:
            self._released(args[0])
        elif method in ("list_runs", "list_holders") and _asks_for_last_holder(options):
            self._world.faults.session_checked(process)
        elif method == "read" and process in self.too_old:
            return [self._as_unknown(args[0], segment) for segment in result]
        return result

    def _delete(self, process, run_id):
        self.deleted[run_id] = finish(deletions.delete(self.repository, run_id, self._world.now))
        kind = "an undo" if self._world.scenario.is_undo(self.names[run_id]) else "a Run"
        self._world.count("undo", f"deleted {kind}")
        self._world.log(f"deletes {self.label(run_id)}", process)

    def deleted_by(self, run_id, time):
        return run_id in self.deleted and self.deleted[run_id].at <= time

    def _refuse_reuse(self, process, new):
        """A real store would take the Run, but the records here are by id."""
        world, deleted_at = self._world, self.deleted[new.run_id].at
        plan = next((it for it in json.loads(new.data)[2] if it["kind"] == "run.undoing"), {})
        # One that was planned before the deletion would be stopped when it came to be recorded.
        asked = [it for it in world.undo_requests if it.host is process]
        if all(it.asked_at > deleted_at for it in asked if it.answered_at > world.now):
            again = {self.names[it["call_id"]] for it in plan.get("writes", ())}
            if any(it.wrote_at and it.call.undoes in again for it in world.ledger.attempts):
                world.fail("undone at most once", f"{self.label(new.run_id)} was planned again")
        return PurraError("unknown_run", "The id of a deleted Run is not used again.")

    def call_name(self, run_id, call_id):
        """An undo's call has the id of the write that it takes back, but a name of its own."""
        return self._undo_calls.get((run_id.partition(".")[0], call_id)) or self.names[call_id]

    def _check_priorities(self, leases):
        world = self._world
        if not world.scenario.has("priorities"):
            return
        priorities = {id: world.scenario.job_of(self.names[id]).priority for id in self.runs}
        lowest = min(priorities[it.run_id] for it in leases)
        for run_id in filter(self.is_free, self.runs):
            world.count("outcome", "left for a higher priority")
            if priorities[run_id] > lowest:
                world.fail("priorities hold", f"{self.label(run_id)} was left for a lower one")

    def is_free(self, run_id):
        """Whether a worker could claim it now."""
        if run_id in self.deleted:
            return False
        head = finish(self.repository.head(run_id))
        return head.status == "running" and not (head.lease_left_s or head.wake_in_s or head.parked)

    def add_newer_event(self, root):
        """Commit a heartbeat, which changes nothing, to stand for a newer version's command."""
        if root not in self.journals or self.run_ids[root][-1] in self.deleted:
            return False
        if (tree := finish(load(self.repository, self.run_ids[root][-1]))).root.ending:
            return False
        data = pack(time.time(), tree.driven_s, [RunHeartbeat()])
        commit = Commit(tree.id, tree.seq, 1, data, None, summary(tree))
        self.newer.append((tree.id, tree.seq + 1))
        return self.perform(self._world.outside, "append", (commit,), {})

    def _as_unknown(self, run_id, segment):
        if (run_id, segment.first) not in self.newer:
            return segment
        return replace(segment, data=segment.data.replace(b"run.heartbeat", b"run.unknown"))

    def unreadable_since(self, process, run_id):
        """The time from which this process could not read the whole journal, or infinity."""
        times = [self.runs[run_id][seq - 1].at for it, seq in self.newer if it == run_id]
        return max(min(times, default=math.inf), self.too_old.get(process, math.inf))

    def latest(self, root, **fields):
        """The last entry of a lineage that has these values."""
        for entry in reversed(self.journals[root]):
            if all(getattr(entry, name) == value for name, value in fields.items()):
                return entry
        return None

    def tenures_of(self, run_id):
        return [it for it in self.tenures[self.names[run_id]] if it.run_id == run_id]

    def release_in(self, entry):
        """The release and the version that a `run.reconfigured` puts its Run under."""
        agent = entry.data["agents"][0]
        return self._world.releases[int(agent["instructions"].split()[1])], agent.get("version", 0)

    def _created(self, process, new, lease):
        world, events = self._world, json.loads(new.data)[2]
        origins = {it["kind"]: self.names[it["origin"]] for it in events if "origin" in it}
        root = origins.get("run.continued", new.run_id)
        if list(origins) == ["run.rewound"]:
            root = add_fork(world.scenario, world.random, origins["run.rewound"])
        elif plan := next((it for it in events if it["kind"] == "run.undoing"), None):
            root = f"u{len(self.undo_plans)}"
            self.undo_plans[root], world.scenario.targets[root] = plan, self.names[plan["target"]]
        self.names[new.run_id] = root
        if root not in self.journals:
            self.journals[root], self.tenures[root], self.run_ids[root] = [], [], []
            self.custody[root] = self._new_custody(process.release)
        self.runs[new.run_id] = []
        self.run_ids[root].append(new.run_id)
        if new.lease_s:
            self._leased(process, lease)
        self._committed(process, new.run_id, None, new.data)

    def _new_custody(self, release):
        return Custody(release, release.version)

    def _leased(self, process, lease):
        world, earlier = self._world, self.tenures_of(lease.run_id)
        taken = bool(earlier) and earlier[-1].ended == math.inf
        if taken:
            earlier[-1].ended, earlier[-1].taken = world.now, True
            world.count("outcome", "takeover")
        tenure = Tenure(lease.run_id, process, world.now)
        self.tenures[self.names[lease.run_id]].append(tenure)
        self._by_token[lease.run_id, lease.token] = tenure
        world.log(f"{'takes over' if taken else 'leases'} {self.label(lease.run_id)}", process)

    def _released(self, lease):
        tenure = self._by_token[lease.run_id, lease.token]
        if tenure.ended == math.inf:
            tenure.ended = self._world.now
            self._world.log(f"releases {self.label(lease.run_id)}", tenure.process)

    def label(self, run_id):
        """A Run's name, with a tick for each retry that led to it."""
        root = self.names[run_id]
        return root + "'" * self.run_ids[root].index(run_id)

    def _appended(self, process, commit):
        run_id = commit.run_id
        self._note_reservations(commit.quota_changes)
        self._committed(process, run_id, self._by_token.get((run_id, commit.token)), commit.data)
        if commit.summary:
            self.kept += commit.summary.pending, commit.summary.transcript or b""
        if commit.summary and commit.summary.status != "running":
            for tenure in self.tenures_of(run_id)[-1:]:
                tenure.ended = min(tenure.ended, self._world.now)

    def _note_reservations(self, changes):
        for it in reservations_in(changes):
            if finish(self.repository.is_reserved(it.run_id, it.attempt)):
                self.reserved.setdefault((it.run_id, it.attempt), it)

    def _committed(self, process, run_id, tenure, data):
        world, root, own = self._world, self.names[run_id], self.runs[run_id]
        self.digest.update(data)
        self.kept.append(data)
        first, journal = len(own), self.journals[root]
        for event in to_builtins(one_by_one(json.loads(data)[2])):
            run = root
            if event["kind"] == "child.event":
                run, event = self.names[event["child_run_id"]], event["event"]
            self._learn_names(run_id, run, event)
            kind, call = event["kind"], event.get("call_id")
            call = call and self.call_name(run_id, call)
            seq = len(journal) + 1
            entry = Entry(run_id, seq, world.now, process, tenure, run, call, kind, event)
            journal.append(entry)
            own.append(entry)
            self._learn_messages(entry)
            self._learn_custody(self.custody[root], entry)
        described = ", ".join(map(_describe, own[first:]))
        world.log(f"commits {self.label(run_id)} #{first + 1}: {described}", process)
        world.faults.committed(process, own[first:])
        world.races.committed(own[first:])

    def _learn_custody(self, custody, entry):
        custody.note(entry)
        if entry.kind == "run.reconfigured" and self._world.scenario.has("deploy"):
            custody.pass_to(*self.release_in(entry))

    def _learn_messages(self, entry):
        """A retry has only a copy of its origin's input, and so has a fork that is no edit."""
        texts = texts_in(entry)
        if entry.kind == "run.configured":
            is_copy = not texts or (texts[0] in self.messages and entry.run != entry.run_id)
            self.inputs.setdefault(entry.run, texts)
            texts = [] if is_copy else texts
        for text in texts:
            self.messages.setdefault(text, []).append(entry)

    def _learn_names(self, run_id, run, event):
        call_id = event.get("call_id")
        if call_id and self._world.scenario.is_undo(run):
            self._learn_undo_call(run_id, run, call_id)
        if event["kind"] == "model.completed":
            for call in event.get("calls", ()):
                arguments = json.loads(call["arguments"])
                name = call.get("echo_id", argument_in(arguments)).partition("@")[0]
                self.names[call["call_id"]], self.arguments[name] = name, arguments
        elif event["kind"] == "child.started":
            self.names[event["child_run_id"]] = self.call_name(run_id, call_id)

    def _learn_undo_call(self, run_id, run, call_id):
        """It takes a write back, or else hands a sub-agent's writes to a child."""
        world = self._world
        if (run_id, call_id) in self._undo_calls:
            return
        name = self._undo_calls[run_id, call_id] = f"{run}/{len(self._undo_calls)}"
        if (write := world.scenario.calls.get(self.names.get(call_id))) and write.write:
            add_undo_call(world.scenario, world.random, name, write)
            world.log(f"{name} is to undo {write.name}", world.outside)
        else:
            world.scenario.calls[name] = Call(name, "sub-agent")


def argument_in(arguments):
    """The first, which is the only one that differs from call to call."""
    return next(iter(arguments.values()))


def texts_in(entry):
    """The user's messages in a root's input, or in a steer."""
    if entry.kind == "run.configured":
        return [it["content"] for it in entry.data["order"]["input"]]
    return (
        [it["content"] for it in entry.data["messages"]] if entry.kind == "message.stored" else []
    )


def _asks_for_last_holder(options):
    return options.get("limit") == 1 and "after" in options and options["after"] is None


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
