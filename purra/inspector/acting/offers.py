"""Works out what a page offers to do with a Run, and with each of its pending items."""

from dataclasses import dataclass

from purra.core.machine import repeats
from purra.core.machine.state import Tree
from purra.core.values.config import digest
from purra.core.values.pending import Pending
from purra.inspector.acting.driving import can_drive
from purra.inspector.open_runs import OpenRun
from purra.inspector.site import Site
from purra.operations.call_texts import is_of_flow_undo
from purra.operations.shown_items import fingerprint
from purra.process import clock

# A Run that has just been decided for has no owner until a worker has looked.
_UNCLAIMED_S = 2.0


@dataclass(frozen=True)
class Card:
    """A pending item. It `needs_target` if a hook that we lack must see its result."""

    item: Pending
    why_uncertain: str = ""
    needs_target: bool = False

    @property
    def shown(self) -> str:
        return fingerprint(self.item)

    @property
    def is_undo(self) -> bool:
        return is_of_flow_undo(self.item.call_id)

    @property
    def has_expired(self) -> bool:
        return self.item.expires_at is not None and self.item.expires_at.timestamp() <= clock.now()


@dataclass(frozen=True)
class Offers:
    """`actions` has the names of the forms to show. `shown` tells this Run from any other."""

    run_id: str
    shown: str
    session: str | None
    cards: list[Card]
    actions: frozenset[str]


def identity(tree: Tree, run_id: str) -> str:
    return digest([run_id, tree.created_at])


async def offers_for(site: Site, opened: OpenRun, run_id: str) -> Offers:
    """`run_id` is that of the root, or of a child."""
    tree = opened.tree
    items = [it for it in tree.pending if tree.is_within(tree.calls[it.call_id].run_id, run_id)]
    actions = set[str]()
    if not site.read_only:
        actions = _while_active(site, tree, run_id)
        if site.target and run_id == tree.id and site.target.name == tree.root.agent.name:
            actions |= await _with_target(site, tree)
    cards = await cards_for(site, opened, items)
    return Offers(run_id, identity(tree, run_id), tree.session, cards, frozenset(actions))


async def cards_for(site: Site, opened: OpenRun, items: list[Pending]) -> list[Card]:
    tree, reasons = await opened.load(), await opened.why_uncertain()

    def needs_target(item: Pending) -> bool:
        if item.kind not in ("input", "external") or item.call_id not in tree.calls:
            return False
        run = tree.runs[tree.calls[item.call_id].run_id]
        return tree.has_hook(run, "on_result") and not can_drive(site, tree)

    return [Card(it, reasons.get(it.call_id, ""), needs_target(it)) for it in items]


def _while_active(site: Site, tree: Tree, run_id: str) -> set[str]:
    run = tree.runs[run_id]
    if tree.is_stopping(run):
        return set()
    if not run.program.calls_a_model:
        return {"cancel"}
    lacks_hook = tree.has_hook(run, "on_input") and not can_drive(site, tree)
    return {"cancel", "steer_needs_target" if lacks_hook else "steer"}


async def _with_target(site: Site, tree: Tree) -> set[str]:
    assert site.target is not None
    root = tree.root
    has_ended, is_agent = root.ending is not None, not root.agent.is_workflow
    may_retry = tree.status in ("failed", "canceled") and not tree.retried_by
    ran_out = root.stop is not None and root.stop.code in ("budget_exceeded", "deadline_exceeded")
    has_written = bool(repeats.completed_writes(tree) or list(repeats.borrowed(tree)))
    offered = {
        "chat": is_agent and tree.session is not None,
        "resume": tree.status == "running" and await is_unclaimed(site, tree),
        "retry": may_retry,
        "retry_afresh": may_retry and ran_out and site.target.budgets is not None,
        "fork": has_ended and is_agent and tree.is_admitted and not tree.undoing,
        "undo": has_ended and has_written and not (tree.undoing or tree.retried_by),
    }
    return {name for name, is_offered in offered.items() if is_offered}


async def is_unclaimed(site: Site, tree: Tree) -> bool:
    if clock.now() - tree.now < _UNCLAIMED_S:
        return False
    head = await site.repository.head(tree.id)
    return not (head.lease_left_s or head.wake_in_s or head.parked)
