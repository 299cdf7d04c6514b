"""Checks of what the function was given, and of what happens when a deploy has changed it."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise

from tests.simulation.checks.exclusions import excuse
from tests.simulation.checks.models import clocks_jumped
from tests.simulation.workflows.function import GUARD
from tests.simulation.workflows.releases import History
from tests.simulation.workflows.scenario import step_of

_WORK = ("workflow.advanced", "step.started", "tool.started", "tool.checking", "tool.reviewing")
_WORK += ("model.started", "child.reopened")


def lineages(world):
    """The name and the journal of each Job that was stored."""
    journals = world.store.journals
    return [(it, journals[it]) for it in world.scenario.outlines if it in journals]


def with_history(journal):
    """Each entry, with the History as it was before that."""
    history = History(journal[0].process.release)
    for entry in journal:
        yield entry, history
        history.note(entry)


def _as_text(value):
    """A result has one text, whether it is stored or has been read back."""
    with suppress(ValueError):
        while isinstance(value, str):  # a host may give a result as JSON text
            value = json.loads(value)
    if hasattr(value, "undone"):
        value = {"undone": value.undone, "kept": value.kept}
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _outcomes(root, journal):
    """By its step's label, its code and its text, the entries that committed an outcome."""
    found, labels = defaultdict(list), {}
    for entry, after in pairwise([*(it for it in journal if it.run == root), journal[0]]):
        data = entry.data
        if entry.kind == "step.started":
            labels[data["step_id"]] = data["goal"]
        elif entry.kind == "step.result" and data["step_id"] in labels:
            key = labels[data["step_id"]], data.get("code"), _as_text(data.get("content", ""))
            found[key].append(entry)
        elif entry.kind == "tool.result":
            # A write that is reconciled after its Run has stopped has no `tool.failed`.
            code = "tool_error" if data.get("is_error") else None
            code = after.data["code"] if after.kind == "tool.failed" else code
            found[step_of(entry.call), code, _as_text(data["content"])].append(entry)
    return found


def _commit_times(root, journal):
    """A function that gives the time at which a result was committed, or else infinity."""
    outcomes = _outcomes(root, journal)

    def committed_at(result):
        if result.step.kind == "sleep":  # which has no result: see `sleeps_last`
            return 0
        entries = outcomes.get((result.label, result.code, _as_text(result.value)))
        return entries[0].at if entries else math.inf

    return committed_at


def _executions(world, root):
    return [it for it in world.executions if it.root == root]


def results_are_committed(world):
    """Only a read's result may reach the function before its commit."""
    for root, journal in lineages(world):
        committed_at = _commit_times(root, journal)
        for result in (it for each in _executions(world, root) for it in each.results):
            if committed_at(result) <= result.at:
                continue
            step = result.step
            is_call = step.call and result.label == step.name
            if step.kind == "undo" or (is_call and not _is_read(step)):
                world.fail("results are committed", f"the function was given {result}")
            is_lost = committed_at(result) == math.inf
            world.count("workflow", f"given a read {'that was lost' if is_lost else 'early'}")


def lost_results_lead_nowhere(world):
    """No request and no output is committed without each result that had come before it."""
    for root, journal in lineages(world):
        committed_at = _commit_times(root, journal)
        for entry in (
            it for it in journal if it.kind in ("workflow.advanced", "workflow.returned")
        ):
            for known in _known_before(_executions(world, root), entry):
                if lost := [it for it in known if committed_at(it) > entry.at]:
                    world.fail("lost results lead nowhere", f"event {entry.seq} needs {lost[0]}")


def _known_before(executions, entry):
    """For each time that its owner's function asked for what it has, the results until then."""
    labels = [
        it["step"] if "arguments" in it else it.get("name") for it in entry.data.get("asked", ())
    ]
    for execution in executions:
        if execution.process is not entry.process or execution.began < entry.tenure.began:
            continue
        if entry.kind == "workflow.returned" and execution.output == entry.data.get("output"):
            yield execution.results
        for asked in execution.asked:
            if asked.label in labels and asked.label != "draw" and asked.at < entry.at:
                yield execution.results[: asked.known]


def outputs_are_the_functions(world):
    for root, journal in lineages(world):
        returned = [it.output for it in _executions(world, root)]
        for entry in journal:
            if (entry.kind, entry.run) != ("output.final", root):
                continue
            if (output := entry.data["output"]) not in returned and not world.scenario.has(
                "on_output"
            ):
                world.fail("outputs are the function's", f"{root} gave {output!r}")


def steps_keep_their_results(world):
    """Once a step has a committed value, each replay and each retry gives it that one.

    A note's request changes with what came before it, so a retry may take it anew. A loop takes
    a new guard for each try.
    """
    for root, journal in lineages(world):
        committed_at, first = _commit_times(root, journal), {}
        for result in (it for each in _executions(world, root) for it in each.results):
            may_change = result.step.kind in ("note", "undo") or result.label.endswith(GUARD)
            if result.code or may_change or committed_at(result) == math.inf:
                continue
            earlier = first.setdefault((result.step.name, result.label), result)
            if earlier.value != result.value and not _may_differ(world, root, result):
                world.fail("steps keep their results", f"{earlier}, and then {result}")


def _may_differ(world, root, result):
    """Only in a retry. Its function may have changed, and give the step other arguments."""
    raised = [it.at for it in world.store.journals[root] if it.kind == "workflow.raised"]
    if min(raised, default=math.inf) > result.at:
        return False
    if result.label != "draw":
        return result.step.kind == "step" and len(world.releases) > 1
    user = world.scenario.users_of_draws.get(result.step.name)
    results = (it for each in _executions(world, root) for it in each.results)
    given_at = min(it.at for it in results if (it.step, it.value) == (result.step, result.value))
    written = (it for it in world.ledger.attempts if it.wrote_at and it.wrote_at < given_at)
    if any(step_of(it.call.name) == user for it in written):
        return False
    first = {}
    for it in (it for each in _executions(world, root) for it in each.results):
        first.setdefault((it.step.name, it.label, bool(it.code)), it)
    values = [it.value for it in first.values() if it.label == "draw" and it.code != "interrupted"]
    is_taken = len(set(values)) < len(values)
    return excuse(world, is_taken and "a retry's new request took an equal one's result", root)


def replays_keep_the_order(world):
    """Each driver of a Run gives the function its results in the same order."""
    for root, _ in lineages(world):
        orders = defaultdict(list)
        for execution in _executions(world, root):
            for tenure in world.store.tenures[root]:
                if (
                    tenure.process is execution.process
                    and tenure.began <= execution.began < tenure.ended
                ):
                    orders[tenure.run_id].append(_order_in(execution))
        for one, other in (it for each in orders.values() for it in pairwise(each)):
            if [it for it in one if it in other] != [it for it in other if it in one]:
                world.fail("replays keep the order", f"{root} had {one}, and then {other}")


def _order_in(execution):
    """A read tool that runs again may give the same text, so its results are left out."""
    results = [it for it in execution.results if not _is_read(it.step)]
    return list(dict.fromkeys((it.step.name, it.code, _as_text(it.value)) for it in results))


def _is_read(step):
    return step.call is not None and step.call.tool in ("read", "read_thread")


def sleeps_last(world):
    """A sleep counts from when it was first asked for, through any replay and any retry."""
    for root, _ in lineages(world):
        executions = _executions(world, root)
        asked = [it for each in executions for it in each.asked]
        for result in (it for each in executions for it in each.results):
            if result.step.kind == "sleep" and not clocks_jumped(world, result.at):
                due_at = (
                    min(it.at for it in asked if it.label == result.label) + result.step.seconds
                )
                if result.code or result.at < due_at - 0.002:
                    world.fail("sleeps last", f"{result} was due at {due_at}")


def nothing_runs_under_a_changed_function(world):
    """And a Run is blocked only by a function that has changed."""
    for root, journal in lineages(world):
        was_blocked = False
        for entry, history in with_history(journal):
            has_completed = (entry.kind, entry.run) == ("run.completed", root)
            if not (entry.kind in (*_WORK, "run.blocked") or has_completed):
                continue
            release = entry.process.release
            fits = history.can_be_driven_by(release)
            found = f"release {release.number} added {entry.kind} to {root}, as event {entry.seq}"
            if entry.kind == "run.blocked":
                was_blocked = True
                if fits:
                    world.fail("only a change blocks", f"{found}: {entry.data['message']}")
            elif not fits:
                world.fail("nothing runs under a changed function", found)
            elif has_completed and was_blocked:
                world.count("workflow", "completed after it was blocked")
            elif entry.kind == "workflow.advanced" and release.edit != history.release.edit:
                world.count("workflow", "went on under a change that fits")


def retries_go_on_from_the_failure(world):
    """A retry ends for the same step's failure only if that step has failed once more."""
    for root, journal in lineages(world):
        outcomes, before = _outcomes(root, journal), {}
        for entry, history in with_history(journal):
            for number in entry.data.get("causes", ()) if entry.kind == "workflow.raised" else ():
                request = history.requests[number].data
                label = request["step"] if "arguments" in request else request.get("name", "undo")
                failures = [
                    it for key, its in outcomes.items() if key[0] == label and key[1] for it in its
                ]
                since, before[label] = before.get(label), entry
                if since and since is not entry and label != "draw":
                    world.count("workflow", "a step failed again in a retry")
                    if not any(since.seq < it.seq < entry.seq for it in failures):
                        world.fail("retries go on from the failure", f"{label} did not run again")
