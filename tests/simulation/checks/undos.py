"""Checks of what undos did to the ledger, and of what hosts, forks and sessions were then told."""

import json
import math
from collections import defaultdict

from purra import Undone
from purra.core.values import prompts
from purra.core.values.prompts import RESULT_ERASED
from tests.simulation.checks import conversations
from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.writes import unexcused
from tests.simulation.scenario import root_of


def _undos(world):
    """The name, the journal and the plan of each undo."""
    for name, plan in world.store.undo_plans.items():
        yield name, world.store.journals[name], plan


def _effects(world):
    """By the name of a write, the attempts that took it back."""
    effects = defaultdict(list)
    for attempt in world.ledger.attempts:
        if attempt.call.undoes and attempt.wrote_at:
            effects[attempt.call.undoes].append(attempt)
    return effects


def undone_by(world, write, time):
    """The attempts that had taken a write back by then."""
    return [it for it in _effects(world)[write] if it.wrote_at < time]


def _results(world, run_id):
    """The last result of each call to a write tool in a Run or those it retries, if no error."""
    store = world.store
    run_ids = store.run_ids[store.names[run_id]]
    entries = (it for id in run_ids[: run_ids.index(run_id) + 1] for it in store.runs[id])
    results = {it.call: it for it in entries if it.kind == "tool.result"}
    calls = world.scenario.calls
    writes = [it for name, it in results.items() if calls[name].write and not calls[name].undoes]
    return [it for it in writes if not it.data.get("is_error")]


def _write_behind(world, result):
    """The write whose receipt a result has. None if `on_result` withheld another's."""
    if world.ledger.entries(result.call):
        return result.call
    text = result.data["content"].rpartition("\n")[2]
    return next((it.call.name for it in world.ledger.attempts if it.receipt == text), None)


def _relied_on(world, run_id):
    """By the write, the results that a Run has of it: as its own, or taken from another Run."""
    relied_on = defaultdict(list)
    for result in _results(world, run_id):
        relied_on[_write_behind(world, result)].append(result)
    return relied_on


def undone_at_most_once(world):
    """Nor is a write undone that did not happen, or with anything but what it had and gave."""
    for write, effects in _effects(world).items():
        if len(effects) > 1 and len(unexcused(world, effects)) > 1:
            by = " and ".join(it.call.name for it in effects)
            world.fail("undone at most once", f"{write} was undone by {by}")
    for given in world.ledger.given:
        if write := world.scenario.calls[given.name].undoes:
            _check_given(world, given, write)


def _check_given(world, given, write):
    receipts = [it.receipt for it in world.ledger.entries(write) if it.wrote_at < given.at]
    arguments = [it.argument for it in world.ledger.given if it.name == write]
    result = given.result
    if isinstance(result, list):  # the items of a generator
        result = json.dumps(result, separators=(",", ":"))
    is_its_own = result in receipts or result == prompts.RESULT_WITHHELD
    if not (receipts and is_its_own and given.argument == arguments[-1]):
        found = f"{given.name} got {given.argument} and {result!r}, but {write} gave {receipts}"
        world.fail("undos get what their writes had", found)
    world.count("undo", "of a sub-agent's write" if write.count("/") > 1 else "of a root's write")
    if given.argument == world.scenario.calls[write].amended:
        world.count("undo", "of an amended write")
    if len(world.ledger.attempts_at(given.name)) > 1:
        world.count("undo", "ran again")


def undos_are_asked_for(world):
    """An undo takes back only its target's writes. It asks no model, and no person's approval."""
    for name, journal, plan in _undos(world):
        asked = [it for it in world.undo_requests if it.origin == plan["origin"]]
        if not any(it.asked_at < journal[0].at for it in asked):
            world.fail("undos are asked for", f"nobody asked for {name}")
        if kinds := [it.kind for it in journal if it.kind in _NOT_IN_AN_UNDO]:
            world.fail("undos only undo", f"{name} has {kinds}")
        relied_on = _relied_on(world, plan["target"])
        for attempt in _attempts_of(world, name):
            write = attempt.call.undoes
            if write not in relied_on and None not in relied_on:
                world.fail("undos are asked for", f"{name} took back {write}, which is another's")
            if root_of(write) != world.scenario.targets[name]:
                world.count("undo", "of a write that a fork had taken")


_NOT_IN_AN_UNDO = ("model.started", "approval.requested", "tool.reviewing", "message.stored")
_NOT_IN_AN_UNDO += ("planning.started", "context.gathered", "output.checking")


def _attempts_of(world, undo):
    return [it for it in world.ledger.attempts if root_of(it.call.name) == undo]


def _can_be_undone(world, undo, write):
    """Whether the Agent that planned it had an `undo` for that write, and could find its Run."""
    store, created = world.store, world.store.journals[undo][0]
    release, is_roots = created.process.release, write.count("/") == 1
    has_undo = release.has_undo(world.scenario.calls[write].tool) and (
        is_roots or release.delegates
    )
    is_own = root_of(write) == world.scenario.targets[undo]
    has_gone = any(store.deleted_by(it, created.at) for it in store.run_ids[root_of(write)])
    return has_undo and (is_own or not has_gone)


def latest_are_undone_first(world):
    """An undo claims a write only once each later one that it can undo has been undone."""
    for name, _, plan in _undos(world):
        writes = filter(None, _relied_on(world, plan["target"]))
        claims = {
            it: [attempt.claim.at for attempt in world.ledger.attempts_at(it)]
            for it in writes
            if _can_be_undone(world, name, it)
        }
        for attempt in _attempts_of(world, name):
            made_at = max(claims.get(attempt.call.undoes, [math.inf]))
            for later in (it for it, times in claims.items() if min(times) > made_at):
                world.count("undo", "after that of a later write")
                if not undone_by(world, later, attempt.claim.at):
                    found = f"{name} began on {attempt.call.undoes} before {later}"
                    world.fail("latest are undone first", found)


def outputs_match_the_ledger(world):
    for name, journal, _ in _undos(world):
        for final in (it for it in journal if (it.kind, it.run) == ("output.final", name)):
            _check_output(world, name, final)
            output = Undone(**final.data["output"])
            told = [it.output for it in world.undo_requests if it.run_id == final.run_id]
            if any(it not in (None, output) for it in told):
                world.fail("outputs match the ledger", f"hosts got {told} of {name}")


def _check_output(world, undo, final):
    """Each write is in one list. One that is borrowed may be kept under its taker's id."""
    relied_on = _relied_on(world, world.store.undo_plans[undo]["target"])
    lists = final.data["output"]
    undone, kept = ([world.store.names[id] for id in lists[it]] for it in ("undone", "kept"))
    wrong = [it for it in undone if not undone_by(world, it, final.at)]
    # A deploy can give the read tool the policy "confirm", which makes it a write to the engine.
    has_confirmed = any(it.read_policy == "confirm" for it in world.releases)
    reads = [it for it in kept if world.scenario.calls[it].tool == "read" and has_confirmed]
    unexplained = [it for it in (*undone, *kept) if it not in reads]
    for write, results in relied_on.items():
        listed = [it for it in unexplained if it == write or it in (one.call for one in results)]
        unexplained = [it for it in unexplained if it not in listed]
        if write and (
            len(listed) != 1 or (listed[0] in kept and _can_be_undone(world, undo, write))
        ):
            wrong.append(write)
    if wrong or (unexplained and None not in relied_on):
        found = f"{undo} undid {undone} and kept {kept}, which is wrong for {wrong or unexplained}"
        world.fail("outputs match the ledger", found)
    world.count("undo", "completed" if _attempts_of(world, undo) else "had nothing to do")
    if kept:
        world.count("undo", "kept a write")
    if len(undone) > len({it.call.undoes for it in _attempts_of(world, undo)}):
        world.count("undo", "listed what an earlier one undid")


def nothing_relies_on_an_undone_write(world):
    """No fork is given the result of a write that was undone, and no retry goes on from one."""
    for root, run_ids in world.store.run_ids.items() if world.store.undo_plans else ():
        if world.scenario.is_undo(root):
            continue
        for write, results in _relied_on(world, run_ids[-1]).items():
            is_taken = write and root_of(write) != root
            if is_taken and unexcused(world, undone_by(world, write, results[-1].at)):
                world.fail("forks get no undone write", f"{results[-1].call} got that of {write}")
            for retry in (world.store.runs[it] for it in run_ids[1:]):
                works = any(it.kind in ("model.started", "tool.started") for it in retry)
                had_it = works and results[0].at < retry[0].at
                if had_it and unexcused(world, undone_by(world, write, retry[0].at)):
                    world.fail("retries have no undone write", f"{root} went on without {write}")


def sessions_are_told(world):
    """A model whose conversation has an undo, or the Run that it undid, hears of each write."""
    for charge in world.provider.bill if world.store.undo_plans else ():
        if "/" in charge.run or "purpose" in charge.start.data:
            continue
        lines = [line for it in charge.messages for line in it.text.splitlines()]
        told = [it for it in lines if "Undone: " in it]
        doubts = [it for it in lines if "Perhaps undone: " in it]
        # A compaction that is short of room reduces the oldest to a number.
        is_counted = any(it.endswith("earlier calls to an undo") for it in lines)
        undone = [it for its in _effects(world).values() for it in its if it.wrote_at < charge.at]
        for attempt in (it for it in undone if _should_hear_of(world, charge.run, it)):
            world.count("undo", "session was told")
            is_quoted = any(_quotes(world, it, attempt) for it in told + doubts)
            if not (is_quoted or is_counted) and unexcused(world, [attempt]):
                world.fail("sessions are told", f"{charge.run} did not hear of {attempt.call.name}")
        for line in told:
            if not (RESULT_ERASED in line or any(_quotes(world, line, it) for it in undone)):
                world.fail("sessions are told", f"{charge.run} was told {line}")


def _quotes(world, line, attempt):
    given = next(it for it in world.ledger.given if it.name == attempt.call.name)
    return f'"{given.argument}"' in line


def _should_hear_of(world, run, attempt):
    undo = root_of(attempt.call.name)
    if world.scenario.has("erasures") and world.store.deleted:  # the note may have lost its text
        return False
    earlier, journal = conversations.before(world, run), world.store.journals[undo]
    sessions = [conversations.session_of(world, world.store.run_ids[it][0]) for it in (run, undo)]
    has_target = world.scenario.targets[undo] in earlier and sessions[0] == sessions[1]
    has_ended = any(it.kind in ENDINGS and it.run == undo for it in journal)
    return has_ended and (undo in earlier or has_target)
