"""What must hold of every history. Each check takes the World, and calls its `fail`."""

from tests.simulation.checks import (
    answers,
    budgets,
    deploys,
    journals,
    lineages,
    models,
    outcomes,
    writes,
)
from tests.simulation.checks.deploys import stranded_is_true
from tests.simulation.checks.outcomes import free_runs_move, pending_agrees

CHECKS = [
    writes.written_at_most_once,
    writes.written_only_if_approved,
    writes.one_key_for_each_call,
    writes.results_match_the_ledger,
    writes.uncertain_only_if_begun,
    writes.writes_survive_brief_faults,
    writes.known_outcomes_are_reported,
    journals.commits_are_kept,
    journals.readers_saw_the_journal,
    journals.decisions_hold,
    journals.old_workers_pass_over,
    budgets.bill_within_budget,
    budgets.usage_matches_the_bill,
    budgets.deadlines_count_work,
    deploys.adoption_goes_one_way,
    deploys.calls_keep_their_meaning,
    deploys.stricter_policy_holds,
    models.requests_fit_their_model,
    models.closed_gateways_are_spared,
    models.pauses_are_kept,
    models.patience_lasts,
    lineages.retries_are_answered_truly,
    lineages.settled_calls_stay_settled,
    lineages.histories_have_each_turn_once,
    answers.answers_are_whole,
    outcomes.runs_end,
    outcomes.endings_have_causes,
    outcomes.waits_are_true,
    pending_agrees,
]

__all__ = ["CHECKS", "free_runs_move", "pending_agrees", "stranded_is_true"]
