"""Checks that a tool ran only with arguments that its reviews, and any person, let through."""

from purra import Allow, Ask, Deny
from purra.core.values.prompts import DID_NOT_HAPPEN
from tests.simulation.checks.journals import UNSURE
from tests.simulation.checks.models import clocks_jumped
from tests.simulation.scenario import is_within, root_of


def _reviewers(world, call):
    """Those whose review covers a call. The second list has those who may spare it an approval."""
    if call.undoes:
        return [], []
    has, depth = world.scenario.has, call.name.count("/")
    agents = ["lead", "helper", "junior"][:depth]
    hooks = [it for it in agents if has("review") and (it == "lead" or has("sub-agent hooks"))]
    tools = ["tool"] if call.write and has("tool review") else []
    return tools + hooks, tools + [it for it in hooks if it == agents[-1]]


def calls_are_reviewed(world):
    for given in world.ledger.given:
        for owner in _reviewers(world, world.scenario.calls[given.name])[0]:
            verdicts = [
                it.said
                for it in world.hooks.named("review")
                if (it.owner, it.given, it.outcome) == (owner, given.argument, "returned")
                and is_within(given.name, it.run)
                and it.ended < given.at
            ]
            if not verdicts or isinstance(verdicts[0], Deny):
                found = f"{given.name} ran with {given.argument} after {owner}'s {verdicts}"
                world.fail("calls are reviewed", found)


def is_spared_approval(world, call):
    own = _reviewers(world, call)[1]
    return Allow() in [world.hooks.verdict(it, call.argument) for it in own]


def _asks(world, call):
    verdicts = [world.hooks.verdict(it, call.argument) for it in _reviewers(world, call)[0]]
    return [it for it in verdicts if isinstance(it, Ask)]


def _told(world, name):
    """The approvals and rejections of a call that were acknowledged."""
    decisions = [it for it in world.decisions if it.name == name and it.acknowledged_at]
    return [it for it in decisions if it.verb in ("approve", "reject")]


def was_approved(world, given):
    """Whether a host had approved these very arguments, and none was told of another decision."""
    approvals = [it for it in world.decisions if (it.name, it.verb) == (given.name, "approve")]
    sent = [it.value for it in approvals if it.asked_at < given.at and it.code in UNSURE]
    told = [it.value for it in _told(world, given.name)]
    return given.argument in sent and all(it == given.argument for it in told)


def calls_run_as_approved(world):
    for given in world.ledger.given:
        call = world.scenario.calls[given.name]
        if call.undoes:  # `undos.py` checks that it had its write's arguments, and asked nobody
            continue
        confirms = given.process.release.policy_of(call.tool) == "confirm"
        needs_approval = _asks(world, call) or (confirms and not is_spared_approval(world, call))
        was_decided = any(it.acknowledged_at < given.at for it in _told(world, call.name))
        if given.argument != call.argument:
            world.count("outcome", "ran as amended")
        elif not (needs_approval or was_decided):
            continue
        if not was_approved(world, given):
            world.fail("calls run as approved", f"{call.name} ran with {given.argument}")


def approvals_expire_on_time(world):
    """An approval's time counts from somewhere between its review and the commit that asks."""
    for journal in world.store.runs.values():
        for ask in (it for it in journal if it.kind == "approval.requested"):
            asks = _asks(world, world.scenario.calls[ask.call])
            expires_s = min((it.expires_s for it in asks if it.expires_s), default=float("inf"))
            ends = [it for it in journal if it.call == ask.call and it.kind in _DECIDED]
            if ends and not clocks_jumped(world, ends[0].at):
                _check_decision(world, ask, expires_s, ends[0])


_DECIDED = ("approval.resolved", "approval.expired")


def _check_decision(world, ask, expires_s, end):
    if end.kind == "approval.expired":
        argument = world.scenario.calls[ask.call].argument
        reviews = [it for it in world.hooks.named("review") if it.given == argument]
        if end.at < min((it.ended for it in reviews), default=0) + expires_s:
            world.fail("approvals expire on time", f"{ask.call} expired early")
    elif end.data["approved"]:
        tries = [it for it in world.decisions if (it.name, it.verb) == (ask.call, "approve")]
        if not any(it.host is end.process and it.asked_at < ask.at + expires_s for it in tries):
            world.fail("approvals expire on time", f"{ask.call} was approved after its time")


def failed_writes_stop_their_turn(world):
    """With "skip", a write is skipped if an earlier one of its turn has failed, and only then."""
    for run, script in world.scenario.scripts.items():
        journal = world.store.journals.get(root_of(run), ())
        for turn in script:
            failed = []
            names = [it.name for it in turn]
            for entry in (it for it in journal if it.call in names):
                call, code = world.scenario.calls[entry.call], entry.data.get("code")
                earlier = [it for it in failed if names.index(it.name) < names.index(call.name)]
                if _failed_late(journal, entry) or (
                    entry.kind == "tool.failed" and code != "stopped"
                ):
                    failed.append(call)
                _check_order(world, entry, earlier)


def _failed_late(journal, entry):
    """A write that is settled after its Run has ended gets a result, but no `tool.failed`."""
    following = [it for it in journal[entry.seq : entry.seq + 2] if it.call == entry.call]
    if entry.kind != "tool.reconciled" or [it.kind for it in following] != ["tool.result"]:
        return False
    result = following[0].data  # a retry runs a write again if it did not happen
    return result.get("is_error") and result["content"] != DID_NOT_HAPPEN


def _check_order(world, entry, failed_before):
    skips, failed_writes = world.scenario.has("skip"), [it for it in failed_before if it.write]
    is_claim = entry.kind == "tool.started" and world.scenario.calls[entry.call].write
    if is_claim and skips and failed_writes:
        world.fail("failed writes stop their turn", f"{entry.call} began all the same")
    # After a deploy, a sub-agent may have write tools that it lacked when it began.
    if entry.kind == "child.started" and skips and failed_writes and len(world.releases) == 1:
        for attempt in world.ledger.attempts:
            if is_within(attempt.call.name, entry.call):
                world.fail("failed writes stop their turn", f"{attempt.call.name} was delegated")
    # A call to a tool that a deploy has removed counts as a write.
    causes = failed_before if len(world.releases) > 1 else failed_writes
    if entry.data.get("code") == "skipped" and not (skips and causes):
        world.fail("failed writes stop their turn", f"{entry.call} was skipped for nothing")
