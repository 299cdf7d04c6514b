"""The releases of the application, and the docs' rules for which of them may drive a Run."""

from dataclasses import dataclass, field, replace

from tests.simulation.prices import TARIFFS

# Each model's `max_generation_tokens`, and its context window as a multiple of the scenario's.
MODELS = {"simulated": (None, 1), "small": (350, 1), "large": (2000, 3)}
# What a write's `unit` is when a call leaves it out. A "bare" tool has no such parameter.
SHAPES = ("bare", "cents", "dollars", "required")
# What the model gives when it must.
EXPLICIT_UNIT = "pounds"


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


@dataclass
class Custody:
    """The release that a lineage is under, its version, and those that it was adopted away from."""

    release: Release
    version: int
    former: list = field(default_factory=list)

    def fits(self, release):
        return self.release.needs <= release.needs

    def may_pass_to(self, release):
        is_new = release.version == self.version and release.needs not in self.former
        return release.version > self.version or is_new

    def can_be_driven_by(self, release):
        return self.fits(release) or (release.adopts and self.may_pass_to(release))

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
        release = replace(release, adopts=world.chance(0.75))
    version = release.version + world.chance(0.3)
    return replace(release, number=len(world.releases), version=version)


def rescue_release(world):
    """The remedy that a `config_mismatch` gives."""
    version = max(it.version for it in world.releases) + 1
    return replace(world.releases[-1], number=len(world.releases), adopts=True, version=version)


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


def _change_read(world, release):
    return replace(release, read_policy="confirm" if release.read_policy == "read" else "read")


def _change_sub_agent(world, release):
    return replace(release, delegates=bool(world.scenario.helpers) and not release.delegates)


def _change_output(world, release):
    return replace(release, typed=not release.typed)


_CHANGES = [*[_change_model] * 2, *[_change_write] * 4, _change_read]
_CHANGES += [_change_sub_agent, _change_output]
