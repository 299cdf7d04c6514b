"""Chooses how the host takes part in a history: its hooks, waits, conversations, money and undos.

Each group is drawn apart from the rest of the scenario, which it then adds to.
"""

from dataclasses import replace
from random import Random

from purra import Budgets, Later, Sleep
from tests.simulation.prices import Pricing, draw_ceiling
from tests.simulation.quotas import draw_quotas
from tests.simulation.scenario import Call, Job, root_of

# The share of seeds that have any of these, and how often one of those has each.
SHARE = 0.6
_FEATURES = {
    "setup": 0.3,
    "on_input": 0.3,
    "review": 0.4,
    "on_result": 0.3,
    "on_output": 0.3,
    "on_pending": 0.35,
    "tool review": 0.3,
    "sub-agent hooks": 0.5,
    "failing hooks": 0.4,
    "slow hooks": 0.4,
    "amendments": 0.5,
    "dedupe": 0.4,
    "skip": 0.25,
    "later": 0.4,
    "sleep": 0.3,
    "start_at": 0.2,
    "priorities": 0.25,
    "labels": 0.3,
    "steering": 0.4,
    "if_busy": 0.25,
    "forks": 0.3,
}
# The same for the seeds whose models have prices.
MONEY_SHARE = 0.25
_MONEY_FEATURES = {"ceilings": 0.6, "quotas": 0.5, "new prices": 0.5, "invoke": 0.4}
# The same for those in which hosts undo Runs. The last three may also have been drawn already.
UNDO_SHARE = 0.2
_UNDO_FEATURES = {"deletions": 0.6, "follow-up": 0.4, "forks": 0.4, "retry": 0.3, "deploy": 0.1}
# The share of the seeds with a session in which its Runs are deleted.
ERASURE_SHARE = 0.25
# Those in which something falls due at a Unix time.
TIMED = ("review", "tool review", "later", "sleep", "start_at", "setup", "workflows")


def add_host_features(scenario, seed, without=()):
    random = Random(f"host features {seed}")
    if random.random() >= SHARE:
        return
    scenario.features += [it for it in _draw(random, _FEATURES) if it not in without]
    if scenario.has("if_busy") or (scenario.has("forks", "steering") and random.random() < 0.4):
        scenario.session = "chat"
    if scenario.has("if_busy"):
        _add_senders(scenario, random)
    if scenario.has("priorities") and random.random() < 0.6:  # they matter only in a backlog
        scenario.workers = scenario.concurrency = 1
        scenario.jobs = [replace(job, at_s=0, drive=False) for job in scenario.jobs]
    if scenario.has("amendments") and random.random() < 0.5:
        _confirm_every_write(scenario)
    for job in scenario.jobs:
        _vary_job(scenario, random, job)
    for call in scenario.calls.values():
        _vary_call(scenario, random, call)
    if random.random() < 0.3 and "second cancel" not in without:
        scenario.features.append("second cancel")


def _add_senders(scenario, random):
    """Each sends its messages one after another, and always in the same way."""
    ways = ["steer", "steer", "queue", "queue", "interrupt"]
    for _ in range(random.randint(1, 2)):
        if_busy, after = random.choice(ways), None
        for _ in range(random.randint(1, 3)):
            name = f"r{len(scenario.jobs)}"
            scenario.add_script(name, scenario.helpers, random.choice([0, 0, 1]))
            at_s = random.choice([0, 0.2, scenario.lease_s]) * random.random()
            drive, planned = random.random() < 0.5, random.random() < 0.1
            job = Job(name, at_s, Budgets(None), drive, None, planned, if_busy, after)
            scenario.jobs.append(job)
            after = name


def _confirm_every_write(scenario):
    """And make them all with one tool, so that they can share a `dedupe` key."""
    tool = replace(scenario.write_tools[0], policy="confirm")
    scenario.write_tools = [tool]
    for call in scenario.calls.values():
        if call.write:
            call.tool, call.write = tool.name, tool


def _vary_job(scenario, random, job):
    job.session = scenario.session
    # A store of release 0.1 must refuse these, which is seldom worth a Run.
    has_abilities = not scenario.has("plain store") or random.random() < 0.1
    if job.if_busy == "queue" and not has_abilities:
        job.if_busy = "steer"
    if scenario.has("setup"):
        job.tenant = "a" if job.session else random.choice("ab")
    if scenario.has("labels") and has_abilities:
        job.labels = {"team": random.choice("xy")}
    if scenario.has("priorities") and has_abilities:
        job.priority = random.randint(-1, 2)
    may_wait = job.if_busy == "refuse" and (has_abilities or not job.session)
    if scenario.has("start_at") and may_wait and random.random() < 0.7:
        job.start_s = random.uniform(0, 2 * scenario.lease_s)
    job.is_forbidden = scenario.has("on_input") and random.random() < 0.05


def _vary_delay(scenario, random, call):
    if scenario.has("later") and random.random() < 0.4:
        call.delay = Later(random.choice([None, 0.3, 1.0, scenario.lease_s]))
        call.refused |= random.random() < 0.15
    elif scenario.has("sleep") and random.random() < 0.4:
        call.delay = Sleep(random.choice([0, 0.3, 2.0, 2 * scenario.lease_s]))
    call.timing = random.choice(["early", "in time", "race", "race", "race", "late"])


def _vary_call(scenario, random, call):
    if call.write or call.tool == "read":
        _vary_delay(scenario, random, call)
    if not call.write:
        return
    twins = [
        it.name
        for it in scenario.calls.values()
        if it.tool == call.tool and root_of(it.name) == root_of(call.name) and it is not call
    ]
    if scenario.has("dedupe") and twins and random.random() < 0.3:
        call.argument = f"{random.choice(twins)}~{call.name}"
    if scenario.has("amendments") and random.random() < 0.6:
        key = random.choice([key_in(call.argument), *twins[:3]])
        call.amended = f"{key}~amended {call.name}"


def add_money(scenario, seed):
    random = Random(f"money {seed}")
    if random.random() >= MONEY_SHARE:
        return
    scenario.features += ["prices", *_draw(random, _MONEY_FEATURES)]
    if scenario.has("new prices") and not scenario.has("deploy") and random.random() < 0.5:
        scenario.features.append("deploy")
    # With a context window, the engine's estimate of a request must be about right.
    bytes_per_token = 4 if scenario.context_window else random.choice([1, 4])
    tier_tokens = random.randint(800, 2000) // bytes_per_token
    scenario.pricing = Pricing(bytes_per_token, tier_tokens, random.choice([400, 1000]))
    if scenario.has("ceilings"):
        for job in scenario.jobs:
            job.budgets = replace(job.budgets, max_cost=draw_ceiling(random))
    for helper in scenario.helpers:
        if random.random() < 0.25:
            helper.budgets = replace(helper.budgets, max_cost=draw_ceiling(random) / 2)
    # A store of release 0.1 must fail each Run that has quotas, which is seldom worth a history.
    if scenario.has("quotas") and scenario.has("plain store") and random.random() < 0.7:
        scenario.features.remove("quotas")
    if scenario.has("quotas"):
        _add_quotas(scenario, random)


def _draw(random, features):
    return [name for name, share in features.items() if random.random() < share]


def _add_quotas(scenario, random):
    scenario.quotas = draw_quotas(random)
    # A minute ends 20 s after the loop's clock starts.
    scenario.begins_s = random.choice([0, random.uniform(12, 20), random.uniform(18, 20)])
    scenario.features += [] if scenario.has("setup") else ["setup"]
    for job in scenario.jobs:
        job.tenant = job.tenant or ("a" if job.session else random.choice("ab"))
        job.start_s = job.start_s and job.start_s + scenario.begins_s


def add_undos(scenario, seed):
    random = Random(f"undos {seed}")
    if random.random() >= UNDO_SHARE:
        return
    drawn = [it for it in _draw(random, _UNDO_FEATURES) if not scenario.has(it)]
    scenario.features += ["undo", *drawn]
    if scenario.has("follow-up"):
        _add_follow_up(scenario, random)
    if scenario.session and scenario.has("deletions"):
        scenario.features.remove("deletions")  # which `add_erasures` chooses for a session


def add_erasures(scenario, seed):
    """Hosts delete a session's Runs while later ones plan, compact, fork and undo."""
    random = Random(f"erasures {seed}")
    if scenario.session and random.random() < ERASURE_SHARE:
        scenario.features.append("erasures")
        if not (scenario.follow_up or scenario.has("steering", "if_busy")):
            _add_follow_up(scenario, random, compacting_share=0.8)


def _add_follow_up(scenario, random, compacting_share=0.25):
    """One more message, which races an undo for the session, and may then compact its turn."""
    scenario.session, name = "chat", f"r{len(scenario.jobs)}"
    if compacts := random.random() < compacting_share:
        scenario.context_window = 1500
    scenario.add_script(name, scenario.helpers, 3 if compacts else random.choice([0, 1]))
    ways = ["refuse", "steer", "interrupt"] + ["queue"] * (not scenario.has("plain store"))
    at_s = random.choice([0, 0.3, 2]) * random.random()
    scenario.jobs.append(Job(name, at_s, Budgets(None), True, None, False, random.choice(ways)))
    scenario.follow_up = name
    for job in scenario.jobs:
        job.session, job.tenant = "chat", "a" if scenario.has("setup") else None


def add_undo_call(scenario, random, name, write):
    """What the service will do when it is asked to take a write back."""
    # The tool's `reconcile` is about the write, so a person must settle a doubt about its undo.
    recovery = "idempotent" if write.write.recovery == "idempotent" else "manual"
    tool, refused = replace(write.write, recovery=recovery), random.random() < 0.15
    scenario.calls[name] = Call(name, write.tool, tool, refused=refused, undoes=write.name)
    _vary_delay(scenario, random, scenario.calls[name])


def key_in(argument):
    """The `dedupe` key of a write. What follows a tilde is only another way to put it."""
    return argument.partition("~")[0]


def add_fork(scenario, random, origin):
    """Name a new fork, and have its model ask for much the same as its origin's did."""
    name = f"r{100 + len(scenario.origins)}"
    scenario.origins[name] = origin
    _copy_script(scenario, random, origin, name)
    return name


def _copy_script(scenario, random, original, name):
    scenario.scripts[name] = [
        [_copy_call(scenario, random, call, name) for call in turn]
        for turn in scenario.scripts[original]
    ]


def _copy_call(scenario, random, original, run):
    name = f"{run}/{original.name.rpartition('/')[2]}"
    call = scenario.calls[name] = replace(original, name=name, argument=name)
    if original.name in scenario.scripts:
        _copy_script(scenario, random, original.name, name)
    elif call.write:
        same, reworded = original.argument, f"{key_in(original.argument)}~{name}"
        call.argument = random.choice([same, same, original.amended or same, reworded, name])
        call.amended = call.amended and random.choice([f"{call.amended} in {name}", same])
    return call
