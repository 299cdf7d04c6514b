"""Checks that nothing which a process was told is lost."""

import json
from itertools import product

from msgspec import to_builtins

from purra import Happened
from purra.core.journal.segments import one_by_one
from tests.simulation.checks.exclusions import excuse, for_second_result
from tests.simulation.deletions import read_events
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.scenario import is_within
from tests.simulation.store import finish

_ERASABLE = ("run.rewound", "run.undoing", "run.inherited", "model.started", "task.requested")
_ERASABLE += ("model.completed", "reasoning.delta", "context.compacted", "tool.uncertain")
_ERASABLE += ("run.waiting", "child.event")
ENDINGS = ("run.completed", "run.failed", "run.canceled")
# A request that got no error, or one of these, may have been stored.
UNSURE = (None, "storage_failed", "closed", "config_mismatch", "unknown_run")


def stored_events(world, root):
    """A Run's events, as a reader now gets them."""
    deleted = world.store.deleted.get(root)
    return deleted.events if deleted else finish(read_events(world.store.repository, root))


def _segments(store, run_id):
    deleted = store.deleted.get(run_id)
    return deleted.segments if deleted else finish(store.repository.read(run_id, 0))


def commits_are_kept(world):
    store = world.store
    form = _outline if store.deleted else bytes
    stored = {(id, form(segment.data)) for id in store.runs for segment in _segments(store, id)}
    for commit in store.acknowledged:
        if (commit.run_id, form(commit.data)) not in stored:
            world.fail("commits are kept", f"{commit.run_id} lost the one after {commit.after}")
    for root in world.submitted:
        if root not in store.messages:
            world.fail("commits are kept", f"{root} was submitted, and is not in the store")
    for journal in store.runs.values():
        _check_deltas(world, journal)


def _outline(data):
    """All that must be left of a commit, after a deletion has erased text from it."""
    at, driven_s, events = json.loads(data, parse_int=float)  # a float given as 4 returns as 4.0
    events = to_builtins(one_by_one(events))
    return at, driven_s, *(it["kind"] if it["kind"] in _ERASABLE else str(it) for it in events)


def _check_deltas(world, journal):
    """A commit that was made twice, or taken for made, shows in the streamed text."""
    streamed = {}
    for entry in journal:
        attempt = entry.data.get("attempt")
        if entry.kind == "output.delta":
            streamed[attempt] = streamed.get(attempt, "") + entry.data["text"]
        elif entry.kind == "model.completed" and attempt in streamed:
            same = streamed[attempt] == entry.data.get("text", "")
            if not same:
                world.fail("commits are kept", f"{entry.run} streamed other text than it stored")


def readers_saw_the_journal(world):
    """Each reader saw the start of the journal, with nothing changed, repeated or left out."""
    for root, private, seen in world.seen:
        events = [it for it in stored_events(world, root) if private or it.visibility == "public"]
        if world.store.deleted:
            seen, events = (
                [(it.seq, it.kind) if it.kind in _ERASABLE else it for it in its]
                for its in (seen, events)
            )
        if seen != events[: len(seen)]:
            world.fail("readers saw the journal", f"a reader of {root} saw other events")


def old_workers_pass_over(world):
    """A worker adds only late reports to a Run that is too new for it, and stops claiming it."""
    store = world.store
    for (process, old_since), (root, seq) in product(store.too_old.items(), store.newer):
        journal = store.runs[root]
        tenures = [it for it in store.tenures_of(root) if it.process is process]
        claims = [it for it in tenures if it.began > store.unreadable_since(process, root)]
        # It may go on with an event that it had read before it became too old.
        unread = tenures if old_since <= journal[seq - 1].at else claims
        added = {entry.kind for entry in journal[seq:] if entry.tenure in unread}
        if added - {"tool.reported"}:
            world.fail("old workers pass over", f"{process.name} added {added} to {root}")
        if added:
            world.count("outcome", "reported to a newer Run")
        troubled = world.faults.during(process, 0, world.now, (*STORE_FAULTS, "pause"))
        if "plain store" in world.scenario.features:  # it cannot skip one Run, so leases lapse
            claims = [it for it in claims if not it.taken]
        # A second claim can already be on its way when it releases the first.
        if len(claims) > 2 and not troubled:
            world.fail("old workers pass over", f"{process.name} kept claiming {root}")


def decisions_hold(world):
    for decision in world.decisions:
        if decision.acknowledged_at is not None:
            world.count("outcome", f"host's {decision.verb}")
            holds = _holds(decision, _journal_for(world, decision))
            if not (holds or excuse(world, for_second_result(world, decision), decision.name)):
                world.fail("decisions hold", f"{decision.verb} {decision.name} was acknowledged")


def _journal_for(world, decision):
    """A retry inherits an approval, but not a cancel, nor the results that a stop gave."""
    store = world.store
    if decision.verb in ("approve", "reject"):
        return store.journals[store.names[decision.run_id]]
    return store.runs[decision.run_id]


def _holds(decision, journal):
    known = [it for it in journal if it.at <= decision.acknowledged_at]
    if decision.verb == "cancel":
        stopped = any(
            it.run == decision.name and it.kind in ("run.stopping", *ENDINGS) for it in known
        )
        return stopped and not any(
            it.kind == "tool.started" and is_within(it.call, decision.name)
            for it in journal[len(known) :]
        )

    def values(entries, kind, field):
        return [it.data[field] for it in entries if (it.call, it.kind) == (decision.name, kind)]

    if decision.verb == "answer":
        return values(journal, "tool.result", "content") == [decision.value]
    if decision.verb == "resolve":
        # A tool that goes on to give a result of its own has the last word.
        is_taken = any(it.call == decision.name and it.kind == "tool.resolved" for it in journal)
        results = values(journal, "tool.result", "content")[-1:] if is_taken else [decision.value]
        return decision.value in values(known, "tool.delivered", "content") and results == [
            decision.value
        ]
    if decision.verb == "reconcile":
        return isinstance(decision.value, Happened) in values(known, "tool.reconciled", "happened")
    if decision.verb == "reject" and values(known, "approval.expired", "tool"):
        return not values(journal, "approval.resolved", "approved")
    return values(journal, "approval.resolved", "approved") == [decision.verb == "approve"]
