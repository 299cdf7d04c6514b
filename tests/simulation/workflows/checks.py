"""What must hold of every history of workflows."""

from tests.simulation.checks import (
    approvals,
    budgets,
    delays,
    hooks,
    journals,
    lineages,
    models,
    money,
    outcomes,
    quotas,
    races,
    repeats,
    requests,
    undo_requests,
    undos,
    writes,
)
from tests.simulation.scenario import root_of
from tests.simulation.workflows import replays, steps


def endings_have_causes(world):
    outcomes.endings_have_causes(world, _has_cause)


def _has_cause(world, journal, ending, cause):
    run, root = ending.run, root_of(ending.run)
    if world.scenario.is_undo(run):
        return outcomes.is_justified(world, journal, ending, cause)
    kinds = [it.kind for it in journal if it.run == root]
    if run == root and cause == "completed":
        return "workflow.returned" in kinds
    if cause == "workflow_failed":
        has_raised = any(it.error for it in world.executions if it.root == root)
        return has_raised and any(
            (it.kind, it.run_id) == ("workflow.raised", ending.run_id) for it in journal
        )
    if run == root and cause == "invalid_output":
        return any(it.outcome == "refused" for it in world.hooks.calls if it.run == run)
    if "undo" in run and cause in ("completed", "undo_failed"):
        results = {it.call: it for it in journal if (it.kind, it.run) == ("tool.result", run)}
        return any(it.data.get("is_error") for it in results.values()) == (cause == "undo_failed")
    if run != root and cause == "canceled" and delays.has_withdrawn_a_step(journal):
        return True
    if cause == "budget_exceeded" and lineages.budgets_of(world, ending.run_id).get(
        "max_tool_calls"
    ):
        return True
    return outcomes.is_justified(world, journal, ending, cause)


def count_events(world):
    """A test asserts that each new kind is reached."""
    for _, journal in replays.lineages(world):
        for entry in journal:
            if entry.kind.startswith(("workflow.", "step.", "child.reopened", "run.woken")):
                world.count("workflow", entry.kind)
    for result in (it for each in world.executions for it in each.results if it.code):
        world.count("workflow", f"given {result.code}")


CHECKS = [
    writes.written_at_most_once,
    writes.one_key_for_each_call,
    writes.results_match_the_ledger,
    writes.uncertain_only_if_begun,
    writes.writes_survive_brief_faults,
    writes.known_outcomes_are_reported,
    steps.steps_write_at_most_once,
    steps.fallbacks_stand,
    steps.agents_start_once,
    steps.writes_keep_their_order,
    steps.canceled_steps_do_not_begin,
    steps.completed_runs_leave_nothing_open,
    steps.limits_hold,
    steps.flow_undos_take_all_back,
    steps.retries_have_no_undone_write,
    replays.results_are_committed,
    replays.lost_results_lead_nowhere,
    replays.outputs_are_the_functions,
    replays.steps_keep_their_results,
    replays.replays_keep_the_order,
    replays.sleeps_last,
    replays.nothing_runs_under_a_changed_function,
    replays.retries_go_on_from_the_failure,
    journals.commits_are_kept,
    journals.readers_saw_the_journal,
    journals.decisions_hold,
    journals.old_workers_pass_over,
    budgets.bill_within_budget,
    budgets.usage_matches_the_bill,
    budgets.deadlines_count_work,
    money.bill_within_ceilings,
    money.costs_match_the_bill,
    quotas.limits_are_kept,
    quotas.counts_match_the_calls,
    models.closed_gateways_are_spared,
    requests.requests_are_as_sent,
    lineages.retries_are_answered_truly,
    lineages.settled_calls_stay_settled,
    approvals.calls_are_reviewed,
    approvals.calls_run_as_approved,
    approvals.approvals_expire_on_time,
    repeats.no_write_is_made_again,
    undos.undone_at_most_once,
    undos.undos_are_asked_for,
    undos.latest_are_undone_first,
    undos.outputs_match_the_ledger,
    undos.nothing_relies_on_an_undone_write,
    undo_requests.undos_are_answered_truly,
    delays.deferred_writes_are_not_rerun,
    delays.results_time_out_on_time,
    delays.sleeps_last,
    delays.nothing_starts_early,
    hooks.secrets_are_not_stored,
    hooks.outputs_are_checked,
    hooks.tenants_are_kept_apart,
    hooks.labels_are_kept,
    hooks.pending_items_are_notified,
    outcomes.runs_end,
    endings_have_causes,
    outcomes.waits_are_true,
    outcomes.pending_agrees,
    races.count_races,
    count_events,
]
MEANWHILE = [outcomes.pending_agrees, outcomes.free_runs_move, delays.expiries_are_noticed]
