"""The releases of the application, and the docs' rules for which of them may drive a Run."""

import json
from dataclasses import dataclass, field, replace

from tests.simulation.prices import TARIFFS

# Each model's `max_generation_tokens`, and its context window as a multiple of the scenario's.
MODELS = {"simulated": (None, 1), "small": (350, 1), "large": (2000, 3)}
# What a write's `unit` is when a call leaves it out. A "bare" tool has no such parameter.
SHAPES = ("bare", "cents", "dollars", "required")
# What the model gives when it must.
EXPLICIT_UNIT = "pounds"
# The errors with which a release says that it cannot drive a Run.
MISMATCHES = ("config_mismatch", "workflow_changed")


@dataclass(frozen=True)
class Release:
    """The code that a process runs. `writes` has the name, policy and shape of each write tool."""

    number: int
    models: tuple
    writes: tuple
    read_policy: str = "read"
    delegates: bool = False
    typed: bool = False
    adopts: bool = False
    version: int = 0
    tariff: int = 0
    # The names of the write tools that have an `undo`.
    undoable: tuple = ()

    @property
    def needs(self):
        """What another release must have, to drive this one's Runs without adopting them."""
        needs = {*enumerate(self.models), *self.writes, self.read_policy, ("typed", self.typed)}
        return frozenset(needs | {"sub-agent"} if self.delegates else needs)

    def policy_of(self, tool):
        policies = {name: policy for name, policy, _ in self.writes}
        return self.read_policy if tool == "read" else policies.get(tool)

    def shape_of(self, tool):
        return {name: shape for name, _, shape in self.writes}.get(tool)

    def has_undo(self, tool):
        return tool in self.undoable and self.shape_of(tool) is not None


@dataclass
class Custody:
    """The release that a lineage is under, its version, and those that it was adopted away from.

    For an undo, `to_undo` has the writes that are left, by their call ids.
    """

    release: Release
    version: int
    former: list = field(default_factory=list)
    to_undo: dict = field(default_factory=dict)

    def note(self, entry):
        if entry.kind == "run.undoing":
            self.to_undo = {it["call_id"]: it for it in entry.data.get("writes", ())}
        elif entry.kind == "tool.result":
            self.to_undo.pop(entry.data["call_id"], None)

    def fits(self, release):
        return self.release.needs <= release.needs

    def may_pass_to(self, release):
        is_new = release.version == self.version and release.needs not in self.former
        return release.version > self.version or is_new

    def can_be_driven_by(self, release):
        may_drive = self.fits(release) or (release.adopts and self.may_pass_to(release))
        return may_drive and all(self._can_undo(release, it) for it in self.to_undo.values())

    def _can_undo(self, release, write):
        """It needs the tool, with an `undo`, and must read the arguments as they were meant."""
        was, now = self.release.shape_of(write["tool"]), release.shape_of(write["tool"])
        if "unit" in json.loads(write["arguments"]):
            means_the_same = now != "bare"
        else:
            means_the_same = now == was or (was == "bare" and now != "required")
        is_reached = release.delegates or not write.get("path")
        return release.has_undo(write["tool"]) and means_the_same and is_reached

    def pass_to(self, release, version):
        if version > self.version:
            self.former = []
        elif release.needs != self.release.needs:
            self.former.append(self.release.needs)
        self.release, self.version = release, version


def first_release(world):
    scenario, random = world.scenario, world.random
    release = Release(
        0,
        ("simulated",),
        tuple((it.name, it.policy, "bare") for it in scenario.write_tools),
        delegates=bool(scenario.helpers),
        typed="typed output" in world.faults.enabled,
    )
    if scenario.has("undo"):
        undoable = tuple(it.name for it in scenario.write_tools if world.chance(0.8))
        release = replace(release, undoable=undoable)
    if "fallback" in scenario.features:
        release = _change_model(world, release)
    if "deploy" in scenario.features:
        writes = tuple((name, policy, random.choice(SHAPES)) for name, policy, _ in release.writes)
        release = replace(release, writes=writes, adopts=world.chance(0.5))
    return release


def next_release(world):
    """A change or two to the latest release, or a rollback to an earlier one."""
    random, release = world.random, world.releases[-1]
    if len(world.releases) > 1 and world.chance(0.3):
        version, release = release.version, random.choice(world.releases[:-1])
        release = replace(release, version=version) if world.chance(0.3) else release
    else:
        reprices = world.scenario.has("new prices")
        if reprices:
            release = replace(release, tariff=(release.tariff + 1) % len(TARIFFS))
        for change in random.sample(_CHANGES, random.randint(0 if reprices else 1, 2)):
            release = change(world, release)
        if world.scenario.has("undo") and world.chance(0.25):
            release = _change_undo(world, release)
        release = replace(release, adopts=world.chance(0.75))
    version = release.version + world.chance(0.3)
    return replace(release, number=len(world.releases), version=version)


def rescue_release(world, custody):
    """The remedy that a `config_mismatch` gives. An undo needs the tools that it had."""
    version = max(it.version for it in world.releases) + 1
    release = custody.release if custody.to_undo else world.releases[-1]
    return replace(release, number=len(world.releases), adopts=True, version=version)


def _change_model(world, release):
    count = world.random.randint(2, 3) if "fallback" in world.scenario.features else 1
    return replace(release, models=tuple(world.random.sample(list(MODELS), count)))


def _change_write(world, release):
    """Remove a tool, bring it back, or give it another shape or policy."""
    random, writes = world.random, {it[0]: it for it in release.writes}
    tool = random.choice(world.scenario.write_tools)
    name, policy, shape = writes.get(tool.name, (tool.name, tool.policy, "bare"))
    other_policy = "write" if policy == "confirm" else "confirm"
    reshaped = [(name, policy, it) for it in SHAPES if it != shape]
    writes[name] = random.choice([None, *reshaped, *[(name, other_policy, shape)] * 2])
    return replace(release, writes=tuple(filter(None, writes.values())))


def _change_undo(world, release):
    """A tool gains its `undo`, or loses it."""
    name = world.random.choice(world.scenario.write_tools).name
    others = tuple(it for it in release.undoable if it != name)
    return replace(release, undoable=others if name in release.undoable else (*others, name))


def _change_read(world, release):
    return replace(release, read_policy="confirm" if release.read_policy == "read" else "read")


def _change_sub_agent(world, release):
    return replace(release, delegates=bool(world.scenario.helpers) and not release.delegates)


def _change_output(world, release):
    return replace(release, typed=not release.typed)


_CHANGES = [*[_change_model] * 2, *[_change_write] * 4, _change_read]
_CHANGES += [_change_sub_agent, _change_output]
