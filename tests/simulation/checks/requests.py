"""Checks that `run.requests()` gives what each gateway received, and that deleting erases."""

import re
from dataclasses import replace
from itertools import zip_longest

from purra import Run
from purra.core.values.prompts import ERASED, RESULT_ERASED
from tests.simulation.checks.conversations import session_of
from tests.simulation.checks.exclusions import (
    excuse,
    for_misdated_result,
    for_replaced_turn,
    for_unmarked_fork,
)
from tests.simulation.checks.models import outcome_of
from tests.simulation.store import finish


def requests_are_as_sent(world):
    for name, sent, given in sent_and_given(world):
        if sent != given and world.scenario.has("erasures") and _is_less_erased(sent, given):
            world.count("outcome", "request read back less erased text")
        elif sent != given and not excuse(
            world, for_misdated_result(world) or for_replaced_turn(world), name
        ):
            world.fail("requests are as sent", f"{name} {_difference(sent, given)}")
        world.count("outcome", f"{given.purpose} request read back")


def _is_less_erased(sent, given):
    """It says that text is missing, and shows nothing else that was not sent."""
    notes = list(filter(_is_note, given.messages))
    rest = iter(sent.messages)
    is_part = all(it in rest for it in given.messages if it not in notes)
    return notes and is_part and replace(given, messages=sent.messages) == sent


def _is_note(message):
    return ERASED in message.text or RESULT_ERASED in message.text


def deleted_text_is_gone(world):
    """A call's id, and a message as a summary's prompt retells it, are found only in copies."""
    store = world.store
    for name, run_ids in store.run_ids.items():
        session = session_of(world, run_ids[0])
        if session is None or not all(it in store.deleted for it in run_ids):
            continue
        signs = [rf'"{name}/[\d/]+@']
        # A fork may have asked the same, and a host may have sent it again after the deletion.
        is_asked_again = any(name in its for other, its in store.inputs.items() if other != name)
        if not (is_asked_again or store.messages.get(name, [])[1:]):
            signs += [rf'"content":"{name}"', rf"user: {name}\\n"]
        for run_id in store.runs:
            if run_id not in store.deleted and session_of(world, run_id) == session:
                stored = [it.data for it in finish(store.repository.read(run_id, 0))]
                stored += finish(store.repository.history(run_id))
                world.count("outcome", "searched for deleted text")
                found = re.search("|".join(signs), b"".join(stored).decode())
                if found and not excuse(world, for_unmarked_fork(world, run_ids), name):
                    world.fail("deleted text is gone", f"{store.label(run_id)} has {found[0]}")


def _difference(sent, given):
    if others := [it for it in given.messages if it not in sent.messages and not _is_note(it)]:
        return f"was not sent {others[0]}"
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
