"""Checks of the ledger against the journals."""

from purra import Later
from purra.core.values import prompts
from tests.simulation.checks import exclusions
from tests.simulation.checks.exclusions import excuse
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.features import key_in
from tests.simulation.scenario import root_of


def _writes(world):
    """Each write of the scenario, with the committed events about it."""
    for call in world.scenario.calls.values():
        if call.write:
            journal = world.store.journals.get(root_of(call.name), ())
            yield call, [entry for entry in journal if entry.call == call.name]


def _doubts(world):
    """Each `tool.uncertain`, with the claims that might have taken effect, and what follows it."""
    for _, entries in _writes(world):
        claims, cleared, warned = [], [], False
        for index, entry in enumerate(entries):
            if entry.kind == "tool.started":
                claims, cleared, warned = [*claims, entry], [], False
            elif entry.kind == "tool.reported":
                # A former owner's word that the write is still running outweighs `reconcile`.
                warned |= entry.data["outcome"] in ("running", "deferred")
            elif entry.kind == "tool.uncertain":
                yield entry, claims or (cleared if warned else []), entries[index + 1 :]
            elif entry.kind == "tool.reconciled" or (
                entry.kind == "tool.cleared" and not entry.data.get("may_have_happened")
            ):
                claims, cleared = [], claims


def _attempt_under(world, claim):
    return next((it for it in world.ledger.attempts if it.claim is claim), None)


def unexcused(world, attempts):
    return [
        it
        for it in attempts
        if not excuse(world, exclusions.for_late_write(world, it), it.call.name)
    ]


def written_at_most_once(world):
    for call, _ in _writes(world):
        written = world.ledger.entries(call.name)
        if len(written) > 1 and len(unexcused(world, written)) > 1:
            by = " and ".join(it.process.name for it in written)
            world.fail("written at most once", f"{call.name} ({call.tool}) was written by {by}")


def one_key_for_each_call(world):
    """Each of the host's undos of a write has the same one, which is not the write's."""
    calls = [it for it in world.scenario.calls.values() if world.scenario.is_undo(it.name)]
    undoes = {it.name: f"undo of {it.undoes}" for it in calls if it.undoes}
    pairs = dict.fromkeys((undoes.get(it.name, it.name), it.key) for it in world.ledger.given)
    if not len(pairs) == len(dict(pairs.keys())) == len({key for _, key in pairs}):
        world.fail("one key for each call", f"the calls and their keys are {list(pairs)}")


def results_match_the_ledger(world):
    """In the end, a write's result is its receipt if it happened, and an error if it did not."""
    for call, entries in _writes(world):
        results = [it.data for it in entries if it.kind == "tool.result"]
        written = world.ledger.entries(call.name)
        if not results:
            continue
        if results[-1].get("is_error"):
            true = not unexcused(world, written)
        else:
            true = _is_a_receipt(world, call, results[-1]["content"])
        if not true:
            found = f"{call.name} is in the ledger {len(written)} times: {results[-1]['content']}"
            world.fail("results match the ledger", found)


def _is_a_receipt(world, call, content):
    """Its own, or that of a write which it repeats. Any note for the model comes before it."""
    text, receipts = (
        content.rpartition("\n")[2],
        [it.receipt for it in world.ledger.entries(call.name)],
    )
    if text == prompts.RESULT_WITHHELD:
        return any(it.outcome == "raised" for it in world.hooks.named("on_result"))
    if text == prompts.RESULT_ERASED:
        return bool(world.store.deleted) and not receipts
    if receipts or not world.scenario.has("dedupe", "forks"):
        return text in receipts
    world.count("outcome", "got an earlier write's result")
    return any(
        it.receipt == text and it.call.tool == call.tool and _keys(it.call) & _keys(call)
        for it in world.ledger.attempts
        if world.scenario.job_of(it.call.name) is world.scenario.job_of(call.name)
    )


def _keys(call):
    return {key_in(it) for it in (call.argument, call.amended) if it}


def uncertain_only_if_begun(world):
    for uncertain, claims, _ in _doubts(world):
        if any(_attempt_under(world, claim) for claim in claims):
            continue
        cases = [exclusions.for_unbegun_write(world, claim, uncertain) for claim in claims]
        if not excuse(world, next(filter(None, cases), None), uncertain.call):
            world.fail("uncertain only if begun", f"{uncertain.call} at event {uncertain.seq}")


def writes_survive_brief_faults(world):
    """A write is cancelled, or its result thrown away, only for a good reason."""
    for attempt in world.ledger.attempts:
        if attempt.outcome == "cancelled":
            what, until = "was cancelled", attempt.ended
        elif attempt.outcome in ("returned", "refused") and (doubt := _doubt_after(world, attempt)):
            what, until = f"{attempt.outcome}, but was put in doubt", doubt.at
        else:
            continue
        given_up = exclusions.was_given_up(world, attempt)
        if not (given_up or _owner_was_in_trouble(world, attempt, until)):
            world.fail("writes survive brief faults", f"{attempt.call.name} {what}")


def _doubt_after(world, attempt):
    for entry in world.store.journals[root_of(attempt.call.name)][attempt.claim.seq :]:
        if entry.call == attempt.call.name:
            doubts = ("tool.detached", "tool.doubted", "tool.checking", "tool.uncertain")
            return entry if entry.kind in doubts else None
    return None


def _owner_was_in_trouble(world, attempt, until):
    tenure = attempt.claim.tenure
    return (
        exclusions.crashed_by(world, attempt.process, until)
        or exclusions.was_cut_off(world, tenure, until)
        or exclusions.lease_cut_short(world, tenure)
        # It takes a few more calls to report to a journal that the owner cannot read.
        or (exclusions.was_too_old(world, tenure) and attempt.process.hurried_at <= until)
    )


def known_outcomes_are_reported(world):
    """A write does not stay uncertain while a healthy process knows what became of it."""
    patience_s = world.scenario.lease_s / 2 + 2
    for uncertain, claims, later in _doubts(world):
        if len(claims) != 1:
            continue
        attempt, process = _attempt_under(world, claims[0]), claims[0].process
        if attempt and (attempt.outcome != "returned" or isinstance(attempt.call.delay, Later)):
            continue
        known_at = max(uncertain.at, exclusions.returned_at(world, attempt) if attempt else 0)
        settled_at = next((it.at for it in later if it.kind == "tool.reconciled"), world.now)
        until = min(settled_at, process.closed_at, process.died_at)
        faults = world.faults.during(process, known_at, until, (*STORE_FAULTS, "pause"))
        if until - max([known_at, *(it.ended for it in faults)]) <= patience_s:
            continue
        late = attempt and exclusions.for_late_result(world, attempt)
        if not excuse(world, late, uncertain.call):
            fact = "returned" if attempt else "never began"
            found = f"{uncertain.call} stayed uncertain, though {process.name} knew that it {fact}"
            world.fail("known outcomes are reported", found)
