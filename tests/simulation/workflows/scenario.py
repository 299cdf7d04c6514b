"""Chooses what each Run's function will do."""

from dataclasses import dataclass, replace
from itertools import count

from purra import Budgets
from tests.simulation.features import add_host_features, add_money
from tests.simulation.scenario import Call, Job, Scenario

# How often a seed has each of these.
_FEATURES = {
    "deploy": 0.45,
    "retry": 0.65,
    "undo": 0.25,
    "flow.undo": 0.45,
    "provider outage": 0.1,
    "plain store": 0.1,
}
# A workflow has no session, and its input is JSON.
_OF_AGENTS = ("steering", "if_busy", "forks", "on_input", "skip")

_STEPS = {"call": 9, "step": 2, "draw": 1.5, "note": 1, "sleep": 1.5, "run": 3, "undo": 0.5}
_BLOCKS = {
    "sequence": 3,
    "branch": 1,
    "loop": 1,
    "insist": 1,
    "gather": 1.5,
    "gather all": 0.5,
    "group": 2,
    "race": 2.5,
    "background": 0.5,
    "except": 1.5,
    "finally": 2,
    "saga": 4,
    "fallback": 1.5,
    "batch": 1.5,
}


@dataclass
class Part:
    """A step, which has a `name`, or a block of other `parts`. `function.py` has each kind.

    A call or a run has the `call` that it is first made as, and a sleep has `seconds`.
    """

    kind: str
    name: str = ""
    parts: tuple = ()
    call: Call | None = None
    seconds: float = 0.0

    def __repr__(self):
        if self.parts:
            return f"{self.kind}({', '.join(map(repr, self.parts))})"
        return f"{self.name} {self.call.tool if self.call else self.kind}".strip()


class WorkflowScenario(Scenario):
    """`outlines` has the outermost part of each Job's function, and `steps` each step by name."""

    def __init__(self, random, seed):
        super().__init__(random, seed)
        drawn = [name for name, share in _FEATURES.items() if self._chance(share)]
        self.features = ["workflows", *drawn]
        self.retries = replace(self.retries, patience_s=None)
        self.session = self.context_window = None
        self.delegates, self.most_threads = False, 128
        self.most_children = random.choice([1, 2, 8])
        self.step_error_rate = random.choice([0, 0.1, 0.25])
        self.helpers = [self._helper()] if self._chance(0.55) else []
        self.calls, self.scripts, self.outlines, self.steps = {}, {}, {}, {}
        # By the name of a call, that of the one which is made only if it fails.
        self.fallbacks = {}
        # By the name of a draw, that of the call which stands for a write under the new id.
        self.users_of_draws = {}
        self.jobs = [self._workflow_job(f"r{n}") for n in range(random.choice([1, 1, 2]))]
        add_host_features(self, seed, without=_OF_AGENTS)
        add_money(self, seed)
        self.features = [it for it in self.features if it != "invoke"]

    def _workflow_job(self, name):
        random, names = self._random, (f"{name}/{n}" for n in count())
        parts = [self._part(names, 2) for _ in range(random.randint(1, 3))]
        if self._chance(0.04):
            parts.insert(random.randint(1, len(parts)), Part("bug"))
        self.outlines[name] = Part("sequence", parts=tuple(parts))
        budgets = Budgets(
            random.choice([None, None, 5000, random.randint(20, 300)]),
            max_model_calls=random.choice([100, 100, 100, random.randint(2, 8)]),
            max_tool_calls=random.randint(1, 8) if self._chance(0.12) else None,
            deadline_s=random.uniform(0.5, 3 * self.lease_s) if self._chance(0.12) else None,
        )
        at_s = random.choice([0, random.uniform(0, self.lease_s)])
        return Job(name, at_s, budgets, self._chance(0.4), None, False)

    def _part(self, names, depth):
        if not self._chance([0, 0.4, 0.85][depth]):
            return self._step(names, self._choose(_STEPS))
        kind = self._choose(_BLOCKS)
        if kind == "saga":
            return self._saga(names, depth)
        if kind == "fallback":
            return self._fallback(names, depth)
        if kind == "batch":
            return self._batch(names)
        size = {"insist": 0, "background": 1, "except": 2, "finally": 2, "branch": 2}.get(kind)
        first = []
        if kind in ("branch", "loop"):
            first.append(self._step(names, "step"))
        elif kind == "insist":
            first.append(self._step(names, self._random.choice(["call", "call", "step"])))
        size = self._random.randint(2, 3) if size is None else size
        parts = [*first, *(self._part(names, depth - 1) for _ in range(size))]
        if kind in ("gather", "group") and self._chance(0.3):
            # Nothing but their order then tells two of the branches' requests apart.
            parts = [Part("finally", parts=(it, self._step(names, "draw"))) for it in parts]
        return Part(kind, parts=tuple(parts))

    def _saga(self, names, depth):
        """Some calls and agents, one after another or not, and an undo if anything then fails."""
        random, kinds = self._random, ["call", "call", "run" if self.helpers else "call"]
        steps = [self._step(names, random.choice(kinds)) for _ in range(random.randint(2, 3))]
        side = random.choice(["sequence", "sequence", "group", "gather", "race"])
        parts = [Part(side, parts=tuple(steps)), self._part(names, depth - 1)]
        parts += [Part("bug")] * self._chance(0.6)
        undo = self._step(names, "undo")
        if self._chance(0.3):
            undo = Part("gather", parts=(undo, self._step(names, random.choice(kinds))))
        elif self._chance(0.5):
            undo = Part("insist", parts=(undo,))
        return Part("saga", parts=(*parts, undo))

    def _fallback(self, names, depth):
        """A call in a task, and another if that fails. Both follow a part that may have raised."""
        body = Part("sequence", parts=(self._part(names, depth - 1),))
        body.parts += (Part("bug"),) * self._chance(0.4)
        first, second = (self._step(names, "call") for _ in range(2))
        first.call.refused |= bool(first.call.write) and self._chance(0.6)
        self.fallbacks[first.name] = second.name
        cleanup = Part("except", parts=(Part("gather", parts=(first,)), second))
        return Part("finally", parts=(body, cleanup))

    def _batch(self, names):
        """Rows that each make a call, and then draw an id for another. The first often fails."""
        rows = [[self._step(names, it) for it in ("call", "draw", "call")] for _ in range(2)]
        rows[0][0].call.refused |= bool(rows[0][0].call.write) and self._chance(0.7)
        self.users_of_draws |= {draw.name: user.name for _, draw, user in rows}
        return Part("batch", parts=tuple(Part("sequence", parts=tuple(it)) for it in rows))

    def _choose(self, weights):
        left_out = ["run"] * (not self.helpers) + ["undo", "saga"] * (not self.has("flow.undo"))
        kinds = [it for it in weights if it not in left_out]
        return self._random.choices(kinds, [weights[it] for it in kinds])[0]

    def _step(self, names, kind):
        step = Part(kind, name := next(names))
        if kind == "call":
            step.call = self._call(name, [])
            step.call.refused |= bool(step.call.write) and self._chance(self.step_error_rate)
        elif kind == "run":
            step.call = self._delegate(name, self.helpers[0])
        elif kind == "sleep":  # no two have the same length, which is all that a request shows
            seconds = self._random.choice([0, 0.3, 1, self.lease_s])
            step.seconds = round(seconds + len(self.steps) / 1000, 3)
        self.steps[name] = step
        return step


def step_of(name):
    """The step that a call was made for."""
    return name.partition("+")[0]
