"""Releases that change the function, and the docs' rule for which of them may drive a Run."""

from dataclasses import dataclass, replace
from random import Random

from tests.simulation.releases import Release


@dataclass(frozen=True)
class WorkflowRelease(Release):
    """Each `edit` but 0 changes some of the function's steps."""

    edit: int = 0

    def changes(self, step):
        return bool(self.edit) and Random(f"{self.edit} {step}").random() < 0.3


@dataclass
class Request:
    """A committed request for the named step, in its changed form or in its first."""

    step: str | None
    is_changed: bool
    data: dict


class History:
    """The requests that a replay must repeat. It takes the place of a lineage's `Custody`.

    `release` is the last one whose function added to them, and so is sure to fit.
    """

    def __init__(self, release):
        self.release = release
        # By number. One that a retry has taken back is None.
        self.requests = []
        self.ending = None

    def note(self, entry):
        if entry.kind == "workflow.advanced":
            self.release = release = entry.process.release
            for data in entry.data.get("asked", ()):
                self.requests.append(Request(data["step"], release.changes(data["step"]), data))
        elif entry.kind in ("workflow.returned", "workflow.raised"):
            self.ending = entry
        elif entry.kind == "run.continued":
            kept = zip(self.requests, entry.data["kept"], strict=False)
            self.requests = [it if is_kept else None for it, is_kept in kept]
            self.ending = self.ending if entry.data["has ended"] else None

    def can_be_driven_by(self, release):
        """A function that has ended is not replayed."""
        named = (it for it in self.requests if it and it.step)
        return bool(self.ending) or all(release.changes(it.step) == it.is_changed for it in named)


def first_release(world):
    scenario = world.scenario
    writes = tuple((it.name, it.policy, "bare") for it in scenario.write_tools)
    undoable = tuple(it.name for it in scenario.write_tools if world.chance(0.85))
    return WorkflowRelease(
        0, ("simulated",), writes, delegates=bool(scenario.helpers), undoable=undoable
    )


def next_release(world):
    """It changes the function, or takes a change back. It may give a tool another policy too."""
    release, number = world.releases[-1], len(world.releases)
    if number > 1 and world.chance(0.55):
        return replace(world.random.choice(world.releases[:-1]), number=number)
    if world.chance(0.3):
        (name, policy, shape), *others = release.writes
        policy = "write" if policy == "confirm" else "confirm"
        release = replace(release, writes=((name, policy, shape), *others))
    edit = world.random.randrange(1, 1000) if world.chance(0.85) else release.edit
    return replace(release, number=number, edit=edit)


def rescue_release(world, history):
    """The remedy that a `workflow_changed` gives: the workflow as it was."""
    return replace(history.release, number=len(world.releases))
