"""The faults, and when they strike.

Each seed enables a few kinds, since a fault that always comes with all the others hides what it
does alone. Most faults are aimed at a process just as it has something in flight.
"""

import asyncio
import math
from dataclasses import dataclass
from random import Random

from tests.simulation.decisions import decide
from tests.simulation.features import TIMED
from tests.simulation.process import Process
from tests.simulation.provider import Outage
from tests.simulation.releases import MODELS
from tests.simulation.scenario import is_within, root_of
from tests.simulation.services import Worker, open_hosts

STORE_FAULTS = ("partition", "outage", "failed commits", "lost acknowledgements")
# How often each of these is enabled. They do not draw on `world.random`, so adding one here leaves
# the other seeds' histories as they are, and the tests that name a seed keep their meaning.
_DRAWN_APART = {"upgrade": 0.15}
# These come with the scenario's feature of the same name.
_OF_FEATURES = ("deploy", "provider outage")
# The same, for what the model does. The tests that name a seed turn these off.
MODEL_HABITS = {
    "blank replies": 0.15,
    "typed output": 0.08,
    "overflows": 0.5,
    "thinking summaries": 0.5,
}

# How likely each moment is to draw a fault. The names with a dot are committed events.
MOMENTS = {
    "write began": 0.5,
    "write took effect": 0.1,
    "fault": 0.2,
    "tool.started": 0.2,
    "model.started": 0.1,
    "output.delta": 0.03,
    "tool.checking": 0.2,
    "tool.doubted": 0.2,
    "tool.uncertain": 0.1,
    "tool.result": 0.03,
    "run.stopping": 0.2,
    "run.interrupted": 0.1,
    "run.started": 0.05,
    "approval.resolved": 0.05,
    "run.sleeping": 0.2,
    "run.reconfigured": 0.2,
    "run.blocked": 0.1,
    "run.continued": 0.4,
    "run.retried": 0.2,
    "tool.reviewing": 0.05,
    "approval.amended": 0.2,
    "tool.deferred": 0.2,
    "tool.delivered": 0.2,
    "pending.notifying": 0.2,
    "output.checking": 0.1,
    "message.stored": 0.2,
    "run.admitted": 0.1,
    "run.rewound": 0.3,
    "run.undoing": 0.3,
    "run.undone": 0.3,
    "workflow.resumed": 0.04,
    "workflow.advanced": 0.04,
    "workflow.returned": 0.1,
    "workflow.raised": 0.2,
    "child.reopened": 0.4,
    "read ended": 0.1,
}


@dataclass
class Fault:
    """`process` is None if it affects them all. `hangs` and `rate` are for the store's faults."""

    kind: str
    process: Process | None
    began: float
    ended: float
    hangs: bool = False
    rate: float = 1.0


class Faults:
    def __init__(self, world):
        self._world = world
        random, scenario = world.random, world.scenario
        kinds = [*FAULTS, "provider errors", "racing decisions"]
        kinds = [kind for kind in kinds if kind not in (*_DRAWN_APART, *_OF_FEATURES)]
        how_many = random.choice([0, 1, 1, 2, 2, 3, 3, 4, 6, len(kinds)])
        # These two hand a Run over while its write may still go on, so they come more often.
        kinds += ["graceful stop", "partition"] * 2
        self.enabled = list(dict.fromkeys(random.sample(kinds, how_many)))
        for kind, probability in (_DRAWN_APART | MODEL_HABITS).items():
            if Random(f"{kind} {world.seed}").random() < probability:
                self.enabled.append(kind)
        self._enable_features()
        self._aimed = [kind for kind in self.enabled if kind in FAULTS]
        self._left = random.choice([2, 3, 5, 12]) if self._aimed else 0
        self._odds = random.choice([MOMENTS, MOMENTS, {"write began": 0.8, "fault": 0.1}])
        # After this comes the quiet period, in which everything must settle.
        self.quiet_from = world.now + 10 * scenario.lease_s
        self.past = []
        # The Run, if any, whose every model call kills its process, even in the quiet period.
        self.poisoned = None
        self._current = []
        world.outside.call_later(random.uniform(0, 3 * scenario.lease_s), self._strike, None, None)

    def _enable_features(self):
        """These also strike once on their own, or the other faults would leave them few turns."""
        world, features = self._world, self._world.scenario.features
        for kind in _OF_FEATURES:
            if kind in features:
                self.enabled.append(kind)
                delay_s = world.random.uniform(0, world.scenario.lease_s)
                world.outside.call_later(delay_s, self._strike_everywhere, kind)
        if "retry" in features and "cancel" not in self.enabled:
            self.enabled += ["cancel"] * 2

    def _strike_everywhere(self, kind):
        if self._world.now < self.quiet_from:
            FAULTS[kind](self._world, None, None)

    def moment(self, kind, process, name):
        """Perhaps strike a process that has just done something for the named call or Run."""
        world = self._world
        strikes = self._left > 0 and world.chance(self._odds.get(kind, 0))
        if strikes:
            delays_s = [0, world.scenario.latency_s, 0.1, world.scenario.lease_s / 2]
            delay_s = world.random.choice(delays_s) * world.random.random()
            world.outside.call_later(delay_s, self._strike, process, name)
        return strikes

    def committed(self, process, entries):
        for entry in entries:
            is_undo = entry.kind == "run.undoing" and entry.data.get("writes")
            if is_undo or entry.data.get("goal") == "undo":
                self._go_on_for(entry)
            if entry.kind in MOMENTS:
                self.moment(entry.kind, process, entry.call or entry.run)
            asks = entry.kind in ("approval.requested", "input.requested", "tool.uncertain")
            if asks and self._may("racing decisions", 0.6):
                race(self._world, entry)
            if asks:
                self._strike_while_waiting(entry)
            if entry.kind in ("run.failed", "run.canceled", "run.completed"):
                retry(self._world, entry)

    def _go_on_for(self, undo):
        """An undo comes late, when the Runs before it have drawn most of the faults."""
        world = self._world
        if world.now < self.quiet_from:
            self.quiet_from = max(self.quiet_from, world.now + 4 * world.scenario.lease_s)
            self._left = max(self._left, 2) if self._aimed else 0
            self._strike_while_waiting(undo)

    def _strike_while_waiting(self, entry):
        """Most deploys and cancels in real life find a Run waiting for a person."""
        world = self._world
        if len(world.releases) < 5 and self._may("deploy", 0.4):
            world.outside.call_later(0, deploy, world, None, None)
        if "retry" in world.scenario.features and self._may("cancel", 0.2):
            world.outside.call_later(0, cancel, world, None, root_of(entry.run))

    def model_called(self, run):
        world = self._world
        if run == self.poisoned and not world.over:
            (service,) = [it for it in world.services if it.process is world.loop.process]
            world.outside.call_later(0, crash, world, service, run)

    def session_checked(self, process):
        """A host that stalls on its way to a retry gives the session time to move on."""
        world = self._world
        if world.now < self.quiet_from and world.chance(0.4):
            (service,) = [it for it in world.services if it.process is process]
            pause(world, service, None)

    def provider_errs(self):
        if errs := self._may("provider errors", 0.2):
            self._world.count("fault", "provider errors")
        return errs

    def model_does(self, kind, probability=1):
        """Whether a model that has this habit shows it now."""
        if does := kind in self.enabled and self._world.chance(probability):
            self._world.count("fault", kind)
        return does

    def _may(self, kind, probability):
        world = self._world
        return kind in self.enabled and world.now < self.quiet_from and world.chance(probability)

    def _strike(self, process, name):
        world = self._world
        living = [it for it in world.services if it.process.alive]
        if not (self._left and living) or world.now >= self.quiet_from:
            return
        aimed = [it for it in living if it.process is process]
        service = world.random.choice(aimed if aimed and world.chance(0.9) else living)
        self._left -= 1
        FAULTS[world.random.choice(self._aimed)](world, service, name)
        self.moment("fault", service.process, name)

    def record(self, kind, process, duration_s=0.0, note="", **details):
        world = self._world
        fault = Fault(kind, process, world.now, world.now + duration_s, **details)
        self.past.append(fault)
        self._current = [it for it in (*self._current, fault) if it.ended > world.now]
        world.count("fault", kind)
        lasting = f" for {duration_s:.3f} s" if duration_s else ""
        world.log(f"FAULT {kind}{lasting} {note}", process or world.outside)

    def active(self, process, kinds):
        for fault in self._current:
            applies = fault.kind in kinds and fault.process in (None, process)
            if applies and fault.ended > self._world.now:
                return fault
        return None

    def during(self, process, began, ended, kinds=None):
        """The faults that touched a process at some time from `began` to `ended`."""
        return [
            fault
            for fault in self.past
            if fault.process in (None, process)
            and fault.began <= ended
            and fault.ended >= began
            and (kinds is None or fault.kind in kinds)
        ]

    @property
    def all_ended(self):
        return all(fault.ended <= self._world.now for fault in self._current)


def _length_s(world):
    """Well inside the lease, about as long as it, or well past it."""
    low, high = world.random.choice([(0.01, 0.1), (0.1, 0.45), (0.6, 1.2), (1.2, 3), (1.2, 3)])
    return world.scenario.lease_s * world.random.uniform(low, high)


def _replace_later(world, service):
    if service.process.open:
        world.outside.call_later(world.scenario.duration_s(), service.replace)


def crash(world, service, name):
    world.faults.record("crash", service.process)
    _replace_later(world, service)
    service.process.kill()


def poison(world, service, name):
    if name and not world.faults.poisoned:
        world.faults.poisoned = root_of(name)
        world.faults.record("poison", None, note=f"in {root_of(name)}")


def graceful_stop(world, service, name):
    """The process then exits at once, exits later, or lives on."""
    process = service.process

    async def stop():
        await service.stop(cancel_first=world.chance(0.5))
        linger_s = world.random.choice([0, world.scenario.duration_s(), math.inf, math.inf])
        if linger_s < math.inf:
            await asyncio.sleep(linger_s)
            world.log("exits")
            process.kill()

    def begin():
        if process.open:
            world.faults.record("graceful stop", process)
            _replace_later(world, service)
            process.closed_at = world.now
            process.spawn(stop)

    may_wait = isinstance(service, Worker) and process not in world.store.too_old
    if world.scenario.has("second cancel") and may_wait and world.chance(0.7):
        # It then has a claim to wait for, as well as its drivers.
        service.link.at_next_claim.append(lambda: world.now < world.faults.quiet_from and begin())
    else:
        begin()


def upgrade(world, service, name):
    """A newer host writes to a Run. This worker cannot read that, and is later replaced."""
    root, process = name and root_of(name), service.process
    if isinstance(service, Worker) and process.open and world.store.add_newer_event(root):
        world.faults.record("upgrade", process, note=f"of {root}")
        world.store.too_old.setdefault(process, world.now)
        world.outside.call_later(_length_s(world), graceful_stop, world, service, name)


def pause(world, service, name):
    process, length_s = service.process, _length_s(world)
    if not process.frozen:
        world.faults.record("pause", process, length_s)
        process.pause()
        world.outside.call_later(length_s, process.resume)


def _cut(world, kind, process):
    hangs = world.chance(0.5)
    note = "in which calls hang" if hangs else "in which calls fail"
    world.faults.record(kind, process, _length_s(world), note, hangs=hangs)


def partition(world, service, name):
    _cut(world, "partition", service.process)


def outage(world, service, name):
    _cut(world, "outage", None)


def failed_commits(world, service, name):
    rate = world.random.choice([0.5, 1])
    world.faults.record("failed commits", service.process, _length_s(world) / 2, rate=rate)


def lost_acknowledgements(world, service, name):
    rate = world.random.choice([0.5, 1])
    world.faults.record("lost acknowledgements", service.process, _length_s(world) / 2, rate=rate)


def clock_jump(world, service, name):
    way, sign = world.random.choice([("back", -1), ("forward", 1)])
    # A sleep ends at a Unix time, so a clock that is a day out would make it last a day.
    sleeps = world.scenario.retries.patience_s or world.scenario.has(*TIMED)
    jump_s = world.random.choice([1, 30, 60 if sleeps else 86_400])
    world.faults.record(f"clock {way}", service.process, note=f"by {jump_s} s")
    service.process.clock_error_s += sign * jump_s


def store_clock_jump(world, service, name):
    way, sign = world.random.choice([("forward", 1), ("back", -1)])
    jump_s = _length_s(world)
    world.faults.record(f"store clock {way}", None, note=f"by {jump_s:.3f} s")
    world.outside.clock_error_s += sign * jump_s


def cancel(world, service, name):
    """A host cancels the Run that was aimed at, or one of its ancestors."""
    runs = {name: id for id, name in world.store.names.items() if "." in id}
    runs |= {root: ids[-1] for root, ids in world.store.run_ids.items()}
    chosen = [run for run in runs if name is None or is_within(name, run)]
    if chosen and (hosts := open_hosts(world)):
        run, host = world.random.choice(chosen), world.random.choice(hosts)
        world.count("fault", "cancel")
        host.process.call_later(0, host.start, decide, host, "cancel", run, runs[run])


def deploy(world, service, name):
    """Each process is soon replaced by one with a new release, or lives on with its old one."""
    world.releases.append(release := world.next_release())
    length_s = world.random.choice([0.01, world.scenario.lease_s])
    world.faults.record("deploy", None, length_s, note=f"of {release}")
    for old in world.services:
        if old.process.open and world.chance(0.75):
            world.outside.call_later(world.random.uniform(0, length_s), _retire, world, old)


def _retire(world, service):
    if service.process.open:
        (crash if world.chance(0.25) else graceful_stop)(world, service, None)


def provider_outage(world, service, name):
    """One model, or every one, is away or rate-limited."""
    random, length_s = (
        world.random,
        world.random.choice([1, 3, 10, 20]) * (0.5 + world.random.random()),
    )
    models = list(MODELS) if world.chance(0.6) else world.releases[-1].models[:1]
    code = random.choice(["connection_failed", "rate_limited"] * 3 + ["quota_exceeded"])
    retry_after = random.choice([0.3, 2.0, length_s]) if code == "rate_limited" else None
    outage = Outage(models, world.now + length_s, code, retry_after, random.choice([0.6, 1, 1]))
    world.provider.outages.append(outage)
    world.faults.record("provider outage", None, length_s, note=str(outage))


def retry(world, ending):
    """Hosts retry a Run that has ended, often at the same moment, and whether or not they may."""
    store = world.store
    if "retry" not in world.scenario.features or ending.run not in store.run_ids:
        return
    if len(store.run_ids[ending.run]) > 3 or (ending.kind == "run.completed" and world.chance(0.9)):
        return
    delay_s = world.random.choice([0, world.scenario.duration_s()])
    for host in open_hosts(world) * world.random.randint(1, 2):
        later_s = world.random.choice([3 * world.scenario.latency_s] * 3 + [world.scenario.lease_s])
        host.do_later(delay_s + world.random.uniform(0, later_s), host.retry, ending.run_id)


def race(world, entry):
    """Several decisions about one item, from any hosts, at almost the same moment."""
    verbs = {
        "approval.requested": ["approve", "approve", "reject"],
        "input.requested": ["answer"],
        "tool.uncertain": ["reconcile"],
    }[entry.kind]
    if entry.kind == "approval.requested" and world.scenario.calls[entry.call].amended:
        verbs += ["amend"] * 2
    world.count("fault", "racing decisions")
    for host in open_hosts(world) * 2:
        delay_s = world.random.uniform(0, 3 * world.scenario.latency_s)
        decision = world.random.choice(verbs), entry.call, entry.run_id, entry.data["call_id"]
        if world.chance(0.1):
            decision = "cancel", root_of(entry.run), entry.run_id
        host.process.call_later(delay_s, host.start, decide, host, *decision)


# Each is given the service that it should strike, and the name of what that was working on.
FAULTS = {
    "crash": crash,
    "poison": poison,
    "graceful stop": graceful_stop,
    "upgrade": upgrade,
    "pause": pause,
    "partition": partition,
    "outage": outage,
    "failed commits": failed_commits,
    "lost acknowledgements": lost_acknowledgements,
    "clock jump": clock_jump,
    "store clock jump": store_clock_jump,
    "cancel": cancel,
    "deploy": deploy,
    "provider outage": provider_outage,
}
