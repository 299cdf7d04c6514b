"""Aims what hosts do at the worst moments: an expiry, a timeout, the end of a Run, an undo."""

from datetime import datetime

from tests.simulation import chat, undos
from tests.simulation.decisions import decide, verb_for_approval
from tests.simulation.loop import UNIX_START_S
from tests.simulation.scenario import root_of
from tests.simulation.services import Host, open_hosts

# How likely each committed event is to draw a message from the user.
_ERASED_AT = {"context.compacting": 0.5, "context.compacted": 0.5, "task.requested": 0.3}
_ERASED_AT |= {"run.completed": 0.25, "run.waiting": 0.1, "run.rewound": 0.3, "run.undoing": 0.3}
_AT_REST = (
    "run.completed",
    "run.failed",
    "run.canceled",
    "run.retried",
    "run.forked",
    "run.undone",
)
_STEERED_AT = {
    "model.started": 0.08,
    "tool.started": 0.05,
    "tool.sleeping": 0.5,
    "run.waiting": 0.15,
    "run.stopping": 0.2,
    "run.continued": 0.2,
    "run.rewound": 0.2,
    "run.queued": 0.15,
    "planning.started": 0.3,
    "step.started": 0.3,
    "output.checking": 0.3,
    "context.compacting": 0.3,
    "child.configured": 0.2,
}
_MOST_MESSAGES, _MOST_FORKS, _MOST_DELETIONS = 5, 3, 2


def due_at(entry):
    """When a pending item expires, in the world's time, if no clock has jumped."""
    return datetime.fromisoformat(entry.data["expires_at"]).timestamp() - UNIX_START_S


class Races:
    def __init__(self, world):
        self._world = world
        self._messages = self._forks = self._deletions = 0

    def committed(self, entries):
        world, has = self._world, self._world.scenario.has
        for entry in entries:
            if entry.data.get("expires_at"):
                self._aim_at_expiry(entry)
            if has("steering") and world.chance(_STEERED_AT.get(entry.kind, 0)):
                self._steer(entry, world.random.choice([0, 0.1, 0.5]) * world.random.random())
            is_ending = entry.kind in ("run.failed", "run.canceled", "run.completed")
            if is_ending and "/" not in entry.run:
                self._follow(entry)
            if has("undo") and entry.kind == "tool.completed":
                self._give_up_after(entry)
            if has("deletions") and entry.kind == "run.undoing" and world.chance(0.2):
                self._delete(self._lead_s())
            if has("erasures") and world.chance(_ERASED_AT.get(entry.kind, 0)):
                self._erase()

    def _erase(self):
        world = self._world
        ended = [id for id, its in world.store.runs.items() if its[-1].kind in _AT_REST]
        if ended := [it for it in ended if it not in world.store.deleted]:
            self._delete(self._lead_s(), world.random.choice(ended))

    def _give_up_after(self, result):
        """Most Runs that are undone in real life have stopped half way."""
        world = self._world
        call = world.scenario.calls[result.call]
        if call.write and not call.undoes and world.chance(0.15):
            self._ask(self._lead_s(), decide, "cancel", root_of(result.run), result.run_id)

    def _follow(self, ending):
        scenario = self._world.scenario
        if scenario.is_undo(ending.run):
            self._follow_undo(ending)
            return
        if scenario.has("forks"):
            self._fork(ending)
        if scenario.has("undo"):
            self._undo(ending.run_id)

    def _undo(self, run_id):
        """Often twice, and just as other hosts fork it, retry it or delete a Run."""
        world = self._world
        delay_s = world.random.choice([0, 0, world.scenario.duration_s()])
        name = world.store.names[run_id]
        has_written = any(
            it.wrote_at and root_of(it.call.name) == name for it in world.ledger.attempts
        )
        may_have_writes = has_written or name in world.scenario.origins
        for _ in range(world.random.choice([0, 1, 1, 1, 2] if may_have_writes else [0, 0, 0, 1])):
            origin = run_id if world.chance(0.85) else world.random.choice(list(world.store.runs))
            self._ask(delay_s + self._lead_s(), undos.undo, origin)
        if world.scenario.has("deletions") and world.chance(0.25):
            self._delete(delay_s + 4 * self._lead_s(), run_id if world.chance(0.7) else None)

    def _follow_undo(self, ending):
        """Hosts go on with an undo that has stopped, and try to go on with its target too."""
        world, has = self._world, self._world.scenario.has
        target = world.store.undo_plans[ending.run]["target"]
        if has("deletions") and world.chance(0.7):
            self._delete(self._lead_s(), ending.run_id)
        delay_s = world.random.choice([self._lead_s(), world.scenario.duration_s()])
        for _ in range(world.random.choice([0, 1, 1, 2]) * (ending.kind != "run.completed")):
            self._ask(delay_s + self._lead_s(), undos.undo, ending.run_id)
        if world.chance(0.4):
            origin = world.scenario.origins.get(world.store.names[target])
            other = world.store.run_ids[origin][-1] if origin else target
            self._ask(delay_s + self._lead_s(), undos.undo, other)
        if world.chance(0.7):
            self._ask(delay_s + self._lead_s(), Host.retry, target)
        if has("forks") and self._forks < _MOST_FORKS + 2 and world.chance(0.7):
            self._forks += 1
            self._ask(delay_s + self._lead_s(), chat.fork, target)

    def _delete(self, delay_s, run_id=None):
        world = self._world
        if self._deletions < _MOST_DELETIONS:
            self._deletions += 1
            self._ask(delay_s, undos.delete, run_id or world.random.choice(list(world.store.runs)))

    def answer_ends(self, start, in_s):
        """The model is about to finish an answer, which may complete its Run."""
        if self._world.scenario.has("steering") and self._world.chance(0.35):
            self._steer(start, in_s - self._lead_s())

    def result_is_ready(self, call, run_id, call_id):
        """The service that a tool has handed its work to calls back, and sometimes twice."""
        world = self._world
        if call.timing == "race":
            return
        for _ in range(world.random.choice([1, 1, 2])):
            late_s = (call.delay.timeout_s or 0) + 1 if call.timing == "late" else 0
            delay_s = 0 if call.timing == "early" else late_s + world.random.random()
            self._ask(delay_s, decide, "resolve", call.name, run_id.partition(".")[0], call_id)

    def _lead_s(self):
        """About as long as a command takes to reach the store, or somewhat longer."""
        return self._world.random.uniform(0, 3) * self._world.scenario.latency_s

    def _ask(self, delay_s, function, *args):
        if hosts := open_hosts(self._world):
            host = self._world.random.choice(hosts)
            host.do_later(max(delay_s, 0), function, host, *args)

    def _aim_at_expiry(self, entry):
        world, call = self._world, self._world.scenario.calls[entry.call]
        if call.timing == "race":
            verb = "resolve" if entry.kind == "tool.deferred" else verb_for_approval(call)
            delay_s = min(due_at(entry) - world.now, world.scenario.lease_s) - self._lead_s()
            self._ask(delay_s, decide, verb, call.name, entry.run_id, entry.data["call_id"])

    def _steer(self, entry, delay_s):
        """A message with a key is often sent twice, and a sub-agent is sometimes sent its own."""
        world, store = self._world, self._world.store
        if self._messages >= _MOST_MESSAGES:
            return
        self._messages += 1
        text, run_id = f"m{self._messages}", entry.run_id
        if "/" in entry.run and world.chance(0.5):
            children = (id for id, name in store.names.items() if name == entry.run)
            run_id = next((it for it in children if it.startswith(f"{run_id}.")), run_id)
        key = text if world.chance(0.6) else None
        self._ask(delay_s, chat.steer, run_id, text, key)
        if key and world.chance(0.5):
            later_s = world.random.choice([self._lead_s(), 1])
            self._ask(delay_s + later_s, chat.steer, run_id, text, key)

    def _fork(self, ending):
        """Often at once, when other hosts are forking or retrying it too, or of an earlier Run."""
        world = self._world
        for _ in range(world.random.choice([0, 1, 1, 2])):
            if self._forks < _MOST_FORKS:
                self._forks += 1
                earlier = world.random.choice(list(world.store.runs))
                origin = ending.run_id if world.chance(0.75) else earlier
                delay_s = world.random.choice([self._lead_s()] * 2 + [world.scenario.duration_s()])
                self._ask(delay_s, chat.fork, origin)
                if world.scenario.has("retry") and ending.kind != "run.completed":
                    self._ask(delay_s + 4 * self._lead_s(), Host.retry, origin)
