"""Checks of the steps that ran: writes, agents and undos."""

import json
from collections import defaultdict

from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.lineages import sharing_budgets
from tests.simulation.checks.undos import undone_by
from tests.simulation.checks.writes import unexcused
from tests.simulation.scenario import root_of
from tests.simulation.workflows.replays import lineages, with_history
from tests.simulation.workflows.scenario import step_of


def steps_write_at_most_once(world):
    """A loop or a retry makes a new call for a step only if the earlier ones had no effect."""
    effects = defaultdict(list)
    for attempt in world.ledger.attempts:
        if attempt.wrote_at and not attempt.call.undoes:
            effects[step_of(attempt.call.name)].append(attempt)
            if "+" in attempt.call.name:
                world.count("workflow", "wrote at a later try")
    for step, attempts in effects.items():
        if len(attempts) > 1 and len(unexcused(world, attempts)) > 1:
            by = " and ".join(it.call.name for it in attempts)
            world.fail("steps write at most once", f"{step} was written by {by}")


def fallbacks_stand(world):
    """No retry repeats a call once its fallback has made a write in its place."""
    written = [it for it in world.ledger.attempts if it.wrote_at and not it.call.undoes]
    wrote_at = {step_of(it.call.name): it.wrote_at for it in written}
    for first, second in world.scenario.fallbacks.items():
        if second not in wrote_at:
            continue
        world.count("workflow", "a fallback wrote")
        later = [it for it in written if it.began > wrote_at[second]]
        if unexcused(world, [it for it in later if step_of(it.call.name) == first]):
            world.fail("fallbacks stand", f"{first} was written after {second}")


def agents_start_once(world):
    """A second child for one step would make the writes of the first again."""
    for _, journal in lineages(world):
        started = [it.run for it in journal if it.kind == "child.configured"]
        if len(started) != len(set(started)):
            world.fail("agents start once", f"the children were {started}")


def writes_keep_their_order(world):
    """A workflow's own writes are first claimed in the order in which it asked for them.

    Those that a retry asks for are left out, since they may take the places of earlier ones.
    """
    for root, journal in lineages(world):
        first_run = (it for it in journal if it.run_id == root)
        requests = [it for entry in first_run for it in entry.data.get("asked", ())]
        asked = [it.get("call_id") for it in requests]
        claims = [it.claim for it in world.ledger.attempts if it.claim.run == root]
        places = [asked.index(id) for it in claims if (id := it.data["call_id"]) in asked]
        if (places := list(dict.fromkeys(places))) != sorted(places):
            world.fail("writes keep their order", f"{root} claimed its requests {places}")


def canceled_steps_do_not_begin(world):
    """Nor does any, once the function has ended. A retry may ask for one again."""
    for root, journal in lineages(world):
        canceled, begun = set(), set()
        for entry, history in with_history(journal):
            if entry.kind == "run.continued":
                canceled.clear()
            elif entry.kind == "workflow.advanced":
                requests = (history.requests[it] for it in entry.data.get("canceled", ()))
                canceled.update(it.data.get("call_id") for it in requests)
            elif entry.kind == "step.started" and entry.run == root and history.ending:
                world.fail("canceled steps do not begin", f"{entry.data['goal']} began")
            elif entry.kind == "tool.started" and entry.run == root:
                call_id = entry.data["call_id"]
                if call_id not in begun and (call_id in canceled or history.ending):
                    world.fail("canceled steps do not begin", f"{entry.call} began")
                begun.add(call_id)
            elif (
                entry.kind in ("tool.completed", "tool.failed")
                and entry.data["call_id"] in canceled
            ):
                how = "was withdrawn" if entry.data.get("code") == "stopped" else "went on"
                world.count("workflow", f"canceled call {how}")


def completed_runs_leave_nothing_open(world):
    """A call that has lost a race may go on, and the Run completes only after it."""
    for root, journal in lineages(world):
        if any((it.kind, it.run) == ("run.completed", root) for it in journal):
            last = {
                it.call: it.kind for it in journal if it.kind in ("tool.started", "tool.result")
            }
            if left := [name for name, kind in last.items() if kind == "tool.started"]:
                world.fail("completed runs leave nothing open", f"{root} left {left}")


def limits_hold(world):
    """Those that the provider's bill does not show: on tool calls, and on agents at once."""
    for root, journal in lineages(world):
        begun = {}
        for entry in (it for it in journal if it.kind == "tool.started"):
            begun.setdefault(entry.call, entry.run_id)
        for budgets, run_ids in sharing_budgets(world, root):
            made, most = sum(it in run_ids for it in begun.values()), budgets.get("max_tool_calls")
            if most is not None and made > most:
                world.fail("limits hold", f"{root} made {made} tool calls of {most}")
        running = set()
        for entry in journal:
            if (entry.kind, entry.run) == ("child.started", root):
                running.add(step_of(entry.call))
            elif entry.kind in ENDINGS:
                running.discard(entry.run)
            if len(running) > world.scenario.most_children:
                world.fail("limits hold", f"{root} ran {sorted(running)} at once")


def _flow_undos(journal):
    """The entries that began and ended each `flow.undo`. It has no end if its Run was stopped."""
    for start in journal:
        if start.kind == "step.started" and start.data["goal"] == "undo":
            id, later = start.data["step_id"], journal[start.seq :]
            ends = (it for it in later if it.kind == "step.result" and it.data["step_id"] == id)
            yield start, next(ends, None)


def _made_before(world, root, entry):
    """The lineage's writes that had succeeded by then, in the order of their last claims."""
    earlier, calls = world.store.journals[root][: entry.seq], world.scenario.calls
    results = {it.call: it for it in earlier if it.kind == "tool.result"}
    claims = {it.call: it.seq for it in earlier if it.kind == "tool.started"}
    made = [it for it in claims if world.ledger.entries(it) and not calls[it].undoes]
    return sorted((it for it in made if not results[it].data.get("is_error")), key=claims.get)


def flow_undos_take_all_back(world):
    """An undo takes back each earlier write that it can, latest first, and says so truly."""
    for root, journal in lineages(world):
        inside = []
        for start, end in _flow_undos(journal):
            last_seq = end.seq if end else len(journal)
            made = _made_before(world, root, start)
            has_undo = start.process.release.has_undo
            undoable = [it for it in made if has_undo(world.scenario.calls[it].tool)]
            todo = [it for it in undoable if not undone_by(world, it, start.at)][::-1]
            attempts = [it for it in world.ledger.attempts if root_of(it.call.name) == root]
            attempts = [it for it in attempts if start.seq < it.claim.seq <= last_seq]
            inside += attempts
            tried = list(dict.fromkeys(it.call.undoes for it in attempts))
            if tried != todo[: len(tried)]:
                world.fail("flow.undo keeps its order", f"{root} had {todo}, and took {tried}")
            window = journal[start.seq : last_seq]
            if any(it.kind == "model.started" for it in window):
                world.fail("flow.undo keeps its order", f"an agent of {root} ran beside it")
            if end:
                _check_result(world, journal, end, todo, [it for it in made if it not in undoable])
        for attempt in world.ledger.attempts:
            if root_of(attempt.call.name) == root and attempt.call.undoes and attempt not in inside:
                world.fail("undos are asked for", f"nobody asked for {attempt.call.name}")


def _check_result(world, journal, end, todo, kept):
    code = end.data.get("code")
    world.count(
        "workflow", f"flow.undo: {code or ('undid writes' if todo else 'had nothing to do')}"
    )
    if code:
        return
    lists = {
        key: [world.store.names[id] for id in ids]
        for key, ids in json.loads(end.data["content"]).items()
    }
    is_done = all(undone_by(world, it, end.at) for it in todo)
    was_canceled = any(
        it.data.get("canceled") or it.kind in ("workflow.returned", "run.continued")
        for it in journal[: end.seq]
    )
    if lists != {"undone": todo, "kept": kept[::-1]} or not (is_done or was_canceled):
        world.fail("flow.undo tells the truth", f"it gave {lists}, for {todo} and {kept}")


def retries_have_no_undone_write(world):
    for root, journal in lineages(world):
        undos = [it for it in world.ledger.attempts if it.call.undoes and it.wrote_at]
        for retry in (it for it in journal if it.kind == "run.continued"):
            earlier = [
                it for it in undos if root_of(it.call.name) == root and it.wrote_at < retry.at
            ]
            if unexcused(world, earlier):
                world.fail("retries have no undone write", f"{root} went on after an undo")
