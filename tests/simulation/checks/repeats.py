"""Checks that no write is made twice under one `dedupe` key, or again by a fork."""

from itertools import combinations

from tests.simulation.checks.approvals import was_approved
from tests.simulation.checks.exclusions import excuse, for_cut_lineage
from tests.simulation.checks.undos import undone_by
from tests.simulation.checks.writes import unexcused
from tests.simulation.features import key_in
from tests.simulation.releases import EXPLICIT_UNIT
from tests.simulation.scenario import root_of


def _effects(world):
    """Each write that took effect, with what its tool was given, in order."""
    for attempt in world.ledger.attempts:
        if attempt.wrote_at and not attempt.call.undoes:
            yield attempt, next(it for it in world.ledger.given if it.name == attempt.call.name)


def no_write_is_made_again(world):
    """A Run and all that has been forked from it share one record of writes."""
    job_of = world.scenario.job_of
    for (first, had), (second, has) in combinations(_effects(world), 2):
        one, other = first.call, second.call
        if one is other or one.tool != other.tool or job_of(one.name) is not job_of(other.name):
            continue
        if undone_by(world, one.name, second.began):
            if had.argument == has.argument:
                world.count("undo", "write was made again")
            continue
        # A fork that cannot tell what was done asks a person, who may approve a repeat.
        case = for_cut_lineage(world, one.name, other.name, second.began)
        is_fork = root_of(one.name) != root_of(other.name)
        if world.scenario.has("dedupe") and key_in(had.argument) == key_in(has.argument):
            problem = "has the key of"
        elif is_fork and has.argument in (had.argument, one.argument) and _same_unit(had, has):
            problem = "has the arguments of"
        elif is_fork and not was_approved(world, has):
            problem = "was not approved, though it came after"
        else:
            world.count("outcome", "fork's write was approved" if is_fork else "writes differed")
            continue
        # Where both are active at once, the newer Run, which asks, may be the first to write.
        age = list(world.store.journals).index
        newer = has if age(root_of(other.name)) >= age(root_of(one.name)) else had
        if is_fork and was_approved(world, newer) and excuse(world, case, other.name):
            continue
        if len(unexcused(world, [first, second])) == 2:
            world.fail("no write is made again", f"{other.name} {problem} {one.name}")


def _same_unit(had, has):
    return (had.unit == EXPLICIT_UNIT) == (has.unit == EXPLICIT_UNIT)
