"""Which quotas cover a Run, and what its events do to their counts in the store.

The commit that announces a model call carries its reservation, and the commit that settles the call
carries its settlement. So the counts agree with the journal after any crash, and need no sync of
their own. The commit is made even if there is no room. The call's performer asks the store whether
it was reserved, and records `quota.refused` instead of sending it if not.
"""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine.state import RunState, Tree
from purra.core.values.quotas import Charge, Quota, QuotaChange, Reservation, Settlement

_SETTLING = private.ModelCompleted, private.ModelFailed, private.ModelDeferred, private.QuotaRefused


def covering(tree: Tree, run: RunState) -> list[Quota]:
    """Those that `setup` has given this Run, and each Run above it."""
    if not tree.uses_quotas:
        return []
    setups = (it.setup for it in tree.path_to_root(run) if "setup" in it.agent.hooks)
    return [quota for setup in setups if setup for quota in setup.quotas]


def is_bounded(tree: Tree, run: RunState) -> bool:
    """Whether each of its calls must set aside the most tokens and money that it could use."""
    limits = (it for quota in covering(tree, run) for it in (quota.cost, quota.tokens))
    return run.request.budgets.max_cost is not None or any(it is not None for it in limits)


def changes(tree: Tree, events: Iterable[Payload]) -> tuple[QuotaChange, ...]:
    """What must be committed with these events, which have just been applied."""
    found: list[QuotaChange] = []
    for run, event in map(tree.unwrap, events):
        if isinstance(event, _SETTLING):
            found.append(Settlement(run_id=tree.id, attempt=event.attempt, charge=_used(event)))
        elif type(event) is private.ModelStarted and event.bound and (its := covering(tree, run)):
            found.append(
                Reservation(
                    run_id=tree.id,
                    attempt=event.attempt,
                    quotas=_one_for_each_count(its),
                    charge=event.bound,
                    at=tree.now,
                )
            )
    return tuple(found)


def _used(event: Payload) -> Charge | None:
    """None if the provider never said, so that the call is taken to have used all that it could."""
    if not isinstance(event, private.ModelCompleted | private.ModelFailed):
        return Charge()
    if usage := event.usage:
        return Charge(event.cost or Decimal(0), usage.input_tokens + usage.generation_tokens, 1)
    if isinstance(event, private.ModelCompleted) or event.died:
        return None
    return Charge(requests=0 if event.unsent else 1)


def _one_for_each_count(quotas: list[Quota]) -> tuple[Quota, ...]:
    """Those that share a name and a period become one, with the lowest of each limit."""
    merged: dict[tuple[str, str], Quota] = {}
    for quota in quotas:
        if (other := merged.setdefault((quota.name, quota.per), quota)) is not quota:
            lowest = {
                name: min(limits)
                for name in Charge.__struct_fields__
                if (limits := {getattr(quota, name), getattr(other, name)} - {None})
            }
            merged[quota.name, quota.per] = replace(quota, **lowest)
    return tuple(merged.values())
