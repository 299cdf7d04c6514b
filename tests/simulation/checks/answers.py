"""Checks that a Run completes with the answer that its model gave."""

from tests.simulation.checks.lineages import budgets_of
from tests.simulation.provider import FINAL

_FRESH_STARTS = ("run.configured", "run.reconfigured", "message.stored", "output.refused")


def answers_are_whole(world):
    for root, journal in world.store.journals.items():
        for final in journal:
            if final.kind == "output.final" and not world.scenario.is_undo(root):
                _check(world, root, final, [it for it in journal if it.run == final.run])


def _check(world, root, final, entries):
    output = final.data["output"]
    if final.run == root and final.process.release.typed:
        if output != FINAL:
            world.fail("answers are whole", f"{root} took the draft {output}")
        return
    asked_again = sum(it.kind == "answer.requested" for it in entries)
    fresh_starts = sum(it.kind in _FRESH_STARTS for it in world.store.journals[root])
    budgets = budgets_of(world, final.run_id)
    is_ample = budgets["max_run_generation_tokens"] is None and budgets["max_model_calls"] > 50
    could_go_on = is_ample and not budgets.get("max_cost") and final.run == root
    entries = [it for it in entries if it.run_id == final.run_id]
    if asked_again > 2 * fresh_starts or (not output.strip() and asked_again < 2 and could_go_on):
        world.fail("answers are whole", f"{final.run} asked again {asked_again} times")
    if final.run == root and world.scenario.presentation == "model_live":
        retracted = {it.data["attempt"] for it in entries if it.kind == "output.retracted"}
        deltas = [it.data for it in entries if it.kind == "output.delta"]
        shown = "".join(it["text"] for it in deltas if it["attempt"] not in retracted)
        if shown != output and output.strip():
            world.fail("answers are whole", f"{root} showed other text than its answer")
