"""Checks of the answers that hosts got when they asked for an undo, or for the retry of one."""

from tests.simulation.checks import conversations
from tests.simulation.checks.lineages import doubted_between, kin_of, was_active

_OF_THE_STORE_OR_AGENT = ("storage_failed", "closed")


def undos_are_answered_truly(world):
    """Each host is given the same undo, and a refusal has a true reason."""
    store, given = world.store, {}
    for request in world.undo_requests:
        if request.code in _OF_THE_STORE_OR_AGENT or not (request.code or request.run_id):
            continue
        verb = "retry" if world.scenario.is_undo(store.names[request.origin]) else "undo"
        is_repeat = request.run_id and request.origin in given
        answer = request.code or ("repeated" if is_repeat else "accepted")
        world.count("undo", f"host's {verb}: {answer}")
        if request.run_id:
            plan = store.undo_plans[store.names[request.run_id]]
            first = given.setdefault(request.origin, request.run_id)
            is_true = (plan["origin"], first) == (request.origin, request.run_id)
        else:
            is_true = _is_refused_truly(world, request)
        if not is_true:
            found = f"{store.label(request.origin)} gave {request.code or request.run_id}"
            world.fail("undos are answered truly", found)


def _is_refused_truly(world, request):
    store, span = world.store, (request.asked_at, request.answered_at)
    plan = store.undo_plans.get(store.names[request.origin])
    target = plan["target"] if plan else request.origin
    kin = kin_of(world, target)
    match request.code:
        case "run_active":
            # A fork of another turn of the session may know the target's writes.
            forks = [id for it in world.scenario.origins for id in store.run_ids[it]]
            forks = forks if world.scenario.session else []
            return any(was_active(world, it, *span) for it in kin + forks)
        case "outcome_uncertain":
            return any(doubted_between(store.runs[it], *span) for it in kin)
        case "session_busy":
            session = conversations.session_of(world, target)
            others = [it for it in store.runs if conversations.session_of(world, it) == session]
            return session and any(was_active(world, it, *span) for it in others)
        case "run_completed":
            return plan and any(it.kind == "run.completed" for it in store.runs[request.origin])
        case "config_mismatch":
            return len(world.releases) > 1
        case "unknown_run":
            return any(store.deleted_by(it, request.answered_at) for it in kin)
        case "already_undone" if not conversations.was_refused(world, target):
            undos = [it for it in kin if world.scenario.is_undo(store.names[it])]
            return any(store.deleted_by(it, request.answered_at) for it in undos)
        case "already_retried" if store.run_ids[store.names[target]][-1] != target:
            return True
    # What is left is a target that never took its place.
    if request.code == "invalid_argument":
        start = conversations.beginning(world, store.names[target])
        return start is None or start.at > store.runs[target][-1].at
    return any(it.data.get("code") == request.code for it in store.runs[target])
