"""Plans, and what makes one valid."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter

from purra.core.values.checks import is_name
from purra.core.values.errors import PurraError

_LONGEST_GOAL = 4000


@dataclass(frozen=True, slots=True)
class PlanStep:
    """One step of a `Plan`. `goal` tells the model what to do.

    The step may call only the `tools` that it names, and runs after the steps whose ids are in
    `depends_on`.
    """

    id: str
    goal: str
    _: KW_ONLY
    tools: Sequence[str] = ()
    depends_on: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in "tools", "depends_on":
            if isinstance(value := getattr(self, name), list | set | frozenset):
                object.__setattr__(self, name, tuple(value))


@dataclass(frozen=True, slots=True)
class Plan:
    """The steps that a `Planner` returns. They run one at a time, in dependency order."""

    steps: Sequence[PlanStep]


# The only step of a new plan that is empty. Its reply is the answer, even if it reports a failure.
WRAP_UP = PlanStep("wrap-up", "Tell the user what was done, and what could not be.")
# The same, for a plan that was made again because of a new message.
ANSWER = PlanStep("wrap-up", "Answer my request, and my latest message too.")


def in_order(
    plan: object,
    *,
    tools: Collection[str],
    done: Sequence[PlanStep],
    most: int,
    if_empty: PlanStep | None,
) -> tuple[PlanStep, ...]:
    """The steps still to run, each after its dependencies. Raises `invalid_plan`."""
    if not isinstance(plan, Plan) or not isinstance(plan.steps, list | tuple):
        raise bad_plan(f"it must be a Plan with a list of steps, not {type(plan).__name__}")
    if len(plan.steps) > most:
        raise bad_plan(f"it has {len(plan.steps)} steps, past the limit plan_steps ({most})")
    finished = {step.id: step.goal for step in done}
    steps: dict[str, PlanStep] = {}
    for step in plan.steps:
        _check_step(step, tools)
        if finished.get(step.id) == step.goal:
            continue
        if step.id in steps or step.id in finished:
            raise bad_plan(f"the id {step.id!r} is already taken by another step")
        steps[step.id] = step
    if not steps:
        if if_empty is None:
            raise bad_plan("it has no steps")
        return (if_empty,)
    for step in steps.values():
        for id in step.depends_on:
            if id not in steps and id not in finished:
                raise bad_plan(f"step {step.id!r} depends on {id!r:.80}, which is not a step")
    return _sorted(steps)


def _check_step(step: object, tools: Collection[str]) -> None:
    if not isinstance(step, PlanStep) or not is_name(step.id):
        raise bad_plan("each step must be a PlanStep with a short id")
    if not isinstance(step.goal, str) or not 0 < len(step.goal.strip()) <= _LONGEST_GOAL:
        raise bad_plan(f"step {step.id!r} needs a goal of up to {_LONGEST_GOAL} characters")
    for names in step.tools, step.depends_on:
        if not (isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
            raise bad_plan(f"the tools and dependencies of step {step.id!r} must be lists of names")
    for name in step.tools:
        if name not in tools:
            choice = ", ".join(tools) or "none"
            raise bad_plan(f"step {step.id!r} names the tool {name!r:.80}; the tools are: {choice}")


def _sorted(steps: dict[str, PlanStep]) -> tuple[PlanStep, ...]:
    """As written, except where a step must wait for a later one."""
    graph = TopologicalSorter({id: set(s.depends_on) & set(steps) for id, s in steps.items()})
    try:
        graph.prepare()
    except CycleError as error:
        raise bad_plan(f"its dependencies form a cycle: {' -> '.join(error.args[1])}") from None
    order: list[PlanStep] = []
    ready: set[str] = set()
    while graph.is_active():
        ready.update(graph.get_ready())
        order.append(next(step for id, step in steps.items() if id in ready))
        ready.remove(order[-1].id)
        graph.done(order[-1].id)
    return tuple(order)


def bad_plan(problem: str) -> PurraError:
    return PurraError("invalid_plan", f"The plan is not valid: {problem}.")
