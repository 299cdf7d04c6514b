"""What a seed chooses before the history starts: the settings, the Runs and their scripts."""

from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

from purra import Budgets, Later, Retries, Sleep

# The share of seeds that have any of these, and how often one of those has each. They are drawn
# apart from the rest, so the tests that name a seed can turn them off and keep their history.
_SHARE_WITH_FEATURES = 0.55
FEATURES = {
    "deploy": 0.55,
    "provider outage": 0.55,
    "patience": 0.55,
    "fallback": 0.35,
    "retry": 0.55,
    "plain store": 0.3,
}


@dataclass(frozen=True)
class WriteTool:
    """`style` is where its work is done, and `recovery` is how a doubt about it is settled."""

    policy: str
    recovery: str
    style: str
    timeout_s: float | None

    @property
    def name(self):
        return f"{self.policy}_{self.recovery}_{self.style}" + "_timed" * bool(self.timeout_s)

    @property
    def cannot_be_stopped(self):
        return self.style in ("thread", "detached")


@dataclass
class Call:
    """A tool call that the model will ask for. `name` is unique, and is mostly its `argument` too.

    The name of a call to a sub-agent is also the name of the child's script. `amended` is the
    argument that a person will put in its place. `timing` is when its approval or its result comes,
    if that has a time limit. A call that `undoes` the named write is made by an undo, not a model.
    """

    name: str
    tool: str
    write: WriteTool | None = None
    approve: bool = True
    refused: bool = False
    argument: str = ""
    amended: str | None = None
    delay: Later | Sleep | None = None
    timing: str = "in time"
    undoes: str | None = None

    def __post_init__(self):
        self.argument = self.argument or self.name


@dataclass
class Job:
    """A root Run that a host will submit. With `drive`, the host starts driving it too.

    It is sent only `after` another has been, and with `if_busy` it may join a Run instead.
    """

    name: str
    at_s: float
    budgets: Budgets
    drive: bool
    session: str | None
    planned: bool
    if_busy: str = "refuse"
    after: str | None = None
    start_s: float | None = None
    tenant: str | None = None
    labels: dict = field(default_factory=dict)
    priority: int = 0
    is_forbidden: bool = False


@dataclass
class Helper:
    """A sub-agent. Its model's `usage` is "reported", "omitted", or "absent" and declared so."""

    name: str
    budgets: Budgets | None
    usage: str
    helpers: list = field(default_factory=list)


class Scenario:
    """`scripts` has the turns of each Run, root or child, and each turn is a list of calls."""

    def __init__(self, random, seed):
        self._random = random
        self.lease_s = random.choice([2.0, 3.0, 3.0, 6.0])
        self.stop_grace_s = random.choice([0.3, 1.0, 1.0, 4.0])
        self.latency_s = random.choice([0.001, 0.004, 0.02])
        self.notice_delay_s = random.choice([0.002, 0.05, 0.4])
        self.workers = random.choice([1, 2, 2, 3])
        self.hosts = random.choice([1, 2])
        self.concurrency = random.choice([1, 2, 32, 32])
        self.presentation = random.choice(["model_live", "direct", "direct", "none"])
        self.tool_attempts = random.choice([1, 2, 5, 5])
        self.tool_error_rate = random.choice([0, 0, 0.1, 0.3])
        self.gathers = self._chance(0.15)
        self.session = "chat" if self._chance(0.15) else None
        self.context_window = 1500 if not self.session and self._chance(0.08) else None
        # In these seeds a parent delegates again and again on a tight budget.
        self.delegates = self._chance(0.12)
        tools = [self._write_tool() for _ in range(random.randint(1, 3))]
        self.write_tools = list({tool.name: tool for tool in tools}.values())
        self.helpers = [self._helper()] if self.delegates or self._chance(0.3) else []
        self.calls, self.scripts = {}, {}
        # The name of the Run that each fork was made from, and that each undo takes back.
        self.origins, self.targets = {}, {}
        # The name of the Job, if any, that is held back until a host asks for an undo.
        self.follow_up = None
        self.jobs = [self._job(f"r{n}") for n in range(1 if self.delegates else self._size())]
        # A deadline counts the queue for a thread, which the checks cannot see.
        timed = self.helpers or any(job.budgets.deadline_s for job in self.jobs)
        self.most_threads = 128 if timed else random.choice([1, 128])
        self.features, self.retries = [], Retries(max_retries=2, backoff_s=0.1)
        self.pricing = self.quotas = None
        # How late the history begins, which decides when its first minute ends.
        self.begins_s = 0
        if FEATURES and (apart := Random(f"features {seed}")).random() < _SHARE_WITH_FEATURES:
            self._add_features(apart)

    def _add_features(self, random):
        self.features = [name for name, share in FEATURES.items() if random.random() < share]
        self.retries = Retries(
            max_retries=random.choice([0, 1, 2]),
            backoff_s=random.choice([0.1, 0.1, 1.0]),
            max_wait_s=random.choice([1.0, 5.0, 120.0]),
            patience_s=random.choice([4, 15, 60]) if "patience" in self.features else None,
        )
        if random.random() < 0.3:
            self.session = "chat"
        for job in self.jobs:
            job.session = self.session
            if random.random() < 0.15:
                job.budgets = replace(job.budgets, max_model_calls=random.randint(2, 8))

    def has(self, *features):
        """Whether it has any of these."""
        return any(it in self.features for it in features)

    def is_undo(self, name):
        """Whether it names an undo, or a call or a child of one."""
        return root_of(name) in self.targets

    def job_of(self, name):
        """The Job that a call or a Run goes back to, through any undo and forks."""
        root = self.targets.get(root_of(name), root_of(name))
        while root in self.origins:
            root = self.origins[root]
        return next(job for job in self.jobs if job.name == root)

    def duration_s(self):
        """How long something takes: mostly a moment, or else about the grace or the lease."""
        random = self._random
        scale = random.choices([0.1, self.stop_grace_s, self.lease_s], [6, 2, 2])[0]
        return scale * random.uniform(0.1, 2.2)

    def long_duration_s(self):
        """Long enough for another process to take a Run over, and to look for its write."""
        return max(self.lease_s, self.stop_grace_s) * self._random.uniform(1.3, 3)

    def _chance(self, probability):
        return self._random.random() < probability

    def _size(self):
        return self._random.choice([1, 1, 2, 2, 3])

    def _write_tool(self):
        choice = self._random.choice
        return WriteTool(
            policy=choice(["write", "write", "confirm"]),
            recovery=choice(["reconcile", "reconcile", "idempotent", "manual"]),
            style=choice(["async"] * 3 + ["thread"] * 2 + ["wait_for", "gather", "detached"]),
            timeout_s=choice([None, None, None, None, 0.5, 2.5]),
        )

    def _helper(self, name="helper"):
        choice = self._random.choice
        deadline_s = choice([None, 0.1, 0.3] if self.delegates else [None, None, 0.5, 3.0])
        budgets = Budgets(choice([None, None, 150]), deadline_s=deadline_s)
        usage = choice(["reported"] * (3 if self.delegates else 10) + ["omitted"] * 2 + ["absent"])
        nested = [self._helper("junior")] if name == "helper" and self._chance(0.2) else []
        return Helper(name, budgets, usage, nested)

    def _job(self, name):
        random = self._random
        if self.delegates:
            tokens = random.randint(150, 600)
            calls = (self._delegate(f"{name}/{n}", self.helpers[0]) for n in count())
            self.scripts[name] = [[next(calls)] for _ in range(random.randint(4, 8))]
        else:
            tokens = random.choice([None, None, 5000, 5000, random.randint(20, 300)])
            self.add_script(name, self.helpers, 4 if self.context_window else random.randint(1, 3))
        deadline_s = random.uniform(0.5, 3 * self.lease_s) if self._chance(0.2) else None
        return Job(
            name,
            at_s=random.choice([0, random.uniform(0, self.lease_s)]),
            budgets=Budgets(tokens, deadline_s=deadline_s),
            drive=self._chance(0.4),
            session=self.session,
            planned=self._chance(0.1),
        )

    def add_script(self, name, helpers, turns):
        names = (f"{name}/{n}" for n in count())
        self.scripts[name] = [
            [self._call(next(names), helpers) for _ in range(self._size())] for _ in range(turns)
        ]

    def _call(self, name, helpers):
        random = self._random
        reads = 12 if self.context_window else 2
        weights = {"write": 6, "read": reads, "ask_user": 0.7, "delegate": 3 * len(helpers)}
        kind = random.choices(list(weights), list(weights.values()))[0]
        if kind == "delegate":
            return self._delegate(name, random.choice(helpers))
        if kind == "write":
            tool = random.choice(self.write_tools)
            call = Call(name, tool.name, tool, self._chance(0.8), self._chance(0.07))
        else:
            call = Call(name, random.choice(["read", "read_thread"]) if kind == "read" else kind)
        self.calls[name] = call
        return call

    def _delegate(self, name, helper):
        self.add_script(name, helper.helpers, int(self._chance(0.15 if self.delegates else 0.8)))
        call = self.calls[name] = Call(name, helper.name)
        return call


def root_of(name):
    return name.partition("/")[0]


def is_within(name, ancestor):
    """Whether a call or a Run is `ancestor` itself, or somewhere below it."""
    return f"{name}/".startswith(f"{ancestor}/")
