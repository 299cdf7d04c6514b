"""Counts the races that really took place, by who won. A test asserts that each did."""

from itertools import product

from tests.simulation.checks.conversations import was_refused
from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.models import clocks_jumped
from tests.simulation.races import due_at

_VERBS = {
    "approval.requested": ("approve", "approval.resolved", "approval.expired", "expiry"),
    "tool.deferred": ("resolve", "tool.resolved", ("tool.uncertain", "tool.failed"), "timeout"),
}


def count_races(world):
    for journal in world.store.runs.values():
        for entry in journal:
            if entry.data.get("expires_at") and not clocks_jumped(world, due_at(entry)):
                _against_the_clock(world, journal, entry)
    _against_the_end(world)
    _fork_against_retry(world)
    for rival, requests in ("fork", world.forked), ("retry", world.retried):
        _undo_against(world, rival, requests)
    _undo_against_message(world)
    _undo_against_deletion(world)


def _against_the_clock(world, journal, ask):
    """The host's request was on its way at the very moment that the time ran out."""
    verb, won, lost, rival = _VERBS[ask.kind]
    later = [it for it in journal if it.call == ask.call and it.seq > ask.seq]
    end = next((it for it in later if it.kind == won or it.kind in lost), None)
    for it in world.decisions:
        is_on_its_way = it.asked_at < due_at(ask) < it.answered_at <= world.now
        if end and (it.name, it.verb) == (ask.call, verb) and is_on_its_way:
            if end.kind in lost and end.at >= due_at(ask):
                world.count("race", f"{verb} against {rival}: {rival} won")
            elif end.kind == won and it.acknowledged_at:
                world.count("race", f"{verb} against {rival}: {verb} won")


def _against_the_end(world):
    """A message was on its way at the moment that the model finished its Run's last answer."""
    for sent in world.sent:
        if sent.how not in ("run.steer", "steer") or sent.answered_at > world.now:
            continue
        for charge in world.provider.bill:
            is_on_its_way = sent.asked_at < (charge.answered_at or 0) < sent.answered_at
            if is_on_its_way and (winner := _winner(world, sent, charge)):
                world.count("race", f"steer against the end: {winner} won")


def _winner(world, sent, charge):
    start, stored = charge.start, world.store.messages.get(sent.text, [])
    own = [it for it in world.store.runs[start.run_id] if it.run == start.run]
    later = [it for it in own if it.seq > start.seq and it.kind in _NEXT]
    if stored and later[:1] == stored[:1] and stored[0].at > sent.asked_at:
        return "steer"
    has_ended = later and later[0].kind == "run.completed" and later[0].at < sent.answered_at
    return "the end" if has_ended and sent.code == "run_ended" else None


_NEXT = ("message.stored", "model.started", "run.completed")


def _fork_against_retry(world):
    """Both were asked for at once, of one Run, and one of them took its place."""
    for forked in world.forked:
        for retried in world.retried:
            if forked.origin == retried.origin and _overlap(forked, retried):
                for name, it in ("fork", forked), ("retry", retried):
                    if it.run_id and not was_refused(world, it.run_id):
                        world.count("race", f"fork against retry: {name} won")


def _overlap(one, other):
    return one.asked_at < other.answered_at and other.asked_at < one.answered_at


def _has_work(world, undo):
    """Whether a request for an undo gave one that had writes, and took its place."""
    plan = undo.run_id and world.store.undo_plans[world.store.names[undo.run_id]]
    return plan and plan.get("writes") and not was_refused(world, undo.run_id)


def _undo_against(world, rival, requests):
    for undo, other in product(world.undo_requests, requests):
        if undo.origin == other.origin and _overlap(undo, other):
            if _has_work(world, undo):
                world.count("race", f"undo against {rival}: undo won")
            elif other.run_id and not was_refused(world, other.run_id):
                world.count("race", f"undo against {rival}: {rival} won")


def _undo_against_message(world):
    """One of the two found that the other had the session."""
    for undo in world.undo_requests:
        if undo.code == "session_busy":
            world.count("race", "undo against message: message won")
        elif _has_work(world, undo):
            journal = world.store.runs[undo.run_id]
            ended_at = next((it.at for it in reversed(journal) if it.kind in ENDINGS), world.now)
            sent = (it for it in world.sent if it.how != "run.steer")
            if journal[0].data["session"] and any(
                journal[0].at < it.asked_at < ended_at for it in sent
            ):
                world.count("race", "undo against message: undo won")


def _undo_against_deletion(world):
    """Its target was deleted after it was asked for, and before it had ended."""
    store = world.store
    for undo in world.undo_requests:
        if undo.origin not in store.deleted or store.deleted_by(undo.origin, undo.asked_at):
            continue
        if undo.code == "unknown_run" or (undo.run_id and was_refused(world, undo.run_id)):
            world.count("race", "undo against deletion: deletion won")
        elif _has_work(world, undo) and store.deleted_by(
            undo.origin, store.runs[undo.run_id][-1].at
        ):
            world.count("race", "undo against deletion: undo won")
