"""Checks that `run.requests()` gives what each gateway received."""

from itertools import zip_longest

from purra import Run
from tests.simulation.checks.models import outcome_of
from tests.simulation.store import finish


def requests_are_as_sent(world):
    for name, sent, given in sent_and_given(world):
        if sent != given:
            world.fail("requests are as sent", f"{name} {_difference(sent, given)}")
        world.count("outcome", f"{given.purpose} request read back")


def _difference(sent, given):
    pairs = [*zip_longest(sent.messages, given.messages), (sent, given)]
    return next(f"was sent {one}, and not {other}" for one, other in pairs if one != other)


def sent_and_given(world):
    """Each request that a gateway received from a Run that is still stored, and its record."""
    store = world.store
    received = {charge.start: charge.request for charge in world.provider.bill}
    for (root_id, name), starts in _announced(world).items():
        ids = (id for id, its in store.names.items() if its == name)
        run_id = next(it for it in ids if it.partition(".")[0] == root_id)
        given = finish(finish(Run.open(store.repository, run_id)).requests())
        if len(given) != len(starts):
            world.fail("requests are as sent", f"{name} has {len(given)} of {len(starts)}")
            continue
        for start, request in zip(starts, given, strict=True):
            if start in received:  # its process may have died before it could send it
                yield f"{name} at {start.seq}", received.pop(start), request
    if lost := [it.run for it in received if it.run_id not in store.deleted]:
        world.fail("requests are as sent", f"some are missing for {lost}")


def _announced(world):
    """Each Run's `model.started` events, less those that its journal shows were held back."""
    starts = {}
    for root_id, journal in world.store.runs.items():
        for entry in journal if root_id not in world.store.deleted else ():
            if entry.kind == "model.started" and not _was_held_back(outcome_of(world, entry)):
                starts.setdefault((root_id, entry.run), []).append(entry)
    return starts


def _was_held_back(outcome):
    return outcome.get("kind") in ("model.deferred", "quota.refused") or outcome.get("unsent")
