"""Checks of which release drives a Run, and of what becomes of its open calls."""

import json

from tests.simulation.checks.approvals import is_spared_approval
from tests.simulation.checks.journals import ENDINGS
from tests.simulation.releases import Custody


def adoption_goes_one_way(world):
    """A release works on a Run only if it fits it, and passes one over only if it must."""
    if "deploy" not in world.scenario.features:
        return
    for root, journal in world.store.journals.items():
        first = journal[0].process.release
        custody = Custody(first, first.version)
        for entry in journal:
            release, is_right = entry.process.release, True
            custody.note(entry)
            if entry.kind == "run.reconfigured":
                is_right = _may_adopt(world, custody, entry)
                custody.pass_to(*world.store.release_in(entry))
            elif entry.kind in ("model.started", "tool.started", "tool.checking"):
                is_right = custody.fits(release) and custody.can_be_driven_by(release)
            elif entry.kind == "run.blocked":
                is_right = not custody.can_be_driven_by(release)
            if not is_right:
                found = f"release {release.number} added {entry.kind} to {root} under {custody}"
                world.fail("adoption goes one way", found)


def _may_adopt(world, custody, entry):
    own, (adopter, version) = entry.process.release, world.store.release_in(entry)
    if adopter is custody.release:
        return custody.fits(own) and version >= custody.version
    is_retry = entry.tenure is None
    return custody.may_pass_to(own) and (own.adopts or (is_retry and custody.fits(own)))


def calls_keep_their_meaning(world):
    """A write gets the `unit` that the model gave or relied on, unless its tool then had none.

    An undo gets the one that its write had.
    """
    meant = {}
    for journal in world.store.journals.values():
        for entry in journal:
            for call in entry.data.get("calls", ()):
                arguments = json.loads(call["arguments"])
                shape = entry.process.release.shape_of(call["tool"])
                meant[world.store.names[call["call_id"]]] = arguments.get("unit", shape)
    for given in world.ledger.given:
        if write := world.scenario.calls[given.name].undoes:
            meant[given.name] = [it.unit for it in world.ledger.given if it.name == write][-1]
        if meant[given.name] not in (None, "bare", given.unit):
            found = f"{given.name} was asked for in {meant[given.name]}, and got {given.unit}"
            world.fail("calls keep their meaning", found)


def stricter_policy_holds(world):
    """A call needs approval if any release that has driven it since it was asked for says so."""
    calls = world.scenario.calls
    for journal in world.store.journals.values():
        releases, approved = {}, set()
        for entry in journal:
            release = entry.process.release
            for call in entry.data.get("calls", ()):
                releases[world.store.names[call["call_id"]]] = [release]
            if entry.kind == "run.reconfigured":
                releases = {name: [*earlier, release] for name, earlier in releases.items()}
            elif entry.kind == "approval.resolved" and entry.data["approved"]:
                approved.add(entry.call)
            elif entry.kind == "tool.started" and entry.call in releases.keys() - approved:
                policies = [it.policy_of(calls[entry.call].tool) for it in releases[entry.call]]
                if "confirm" in policies and not is_spared_approval(world, calls[entry.call]):
                    world.fail("stricter policy holds", f"{entry.call} began under {policies}")


async def stranded_is_true(world):
    """Each release lists just the Runs that it could not drive. It holds at any time."""
    for release in world.releases:
        true, hooks = _stranded_by(world.store, release), len(world.hooks.calls)
        listed = await world.build(world.store.repository, release).stranded()
        has_changed = true != _stranded_by(world.store, release)
        # A workflow cannot be replayed without its `deps`.
        lacks_setup = any(it.outcome == "raised" for it in world.hooks.calls[hooks:])
        if sorted(it.run_id for it in listed) != true and not (has_changed or lacks_setup):
            world.fail("stranded is true", f"release {release.number} lists {listed}, not {true}")


def _stranded_by(store, release):
    """Any Agent can end a Run that is stopping."""
    stops = ("run.stopping", *ENDINGS)
    return sorted(
        run_id
        for run_id, journal in store.runs.items()
        if not any(it.kind in stops and it.run == store.names[run_id] for it in journal)
        and not store.custody[store.names[run_id]].can_be_driven_by(release)
    )
