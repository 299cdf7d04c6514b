"""Brings a workflow's function back to where its journal has got to, or finds that it has changed.

Nothing runs but the function itself: each step is given its recorded result.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from purra.core.journal.workflow_events import StepRequest
from purra.core.machine.state import Tree
from purra.core.machine.workflow import rewinds
from purra.core.machine.workflow.state import Activation, Outcome, Step, WorkflowState
from purra.core.values.errors import PurraError
from purra.engine.executions.execution import Asked, Execution, StepRefused, in_words
from purra.engine.executions.tasks import Tasks
from purra.engine.hook_calls import RunHooks
from purra.engine.runtime import AgentRuntime
from purra.tools.context import ToolContext

_Groups = dict[object, deque[Asked]]


def new_execution(runtime: AgentRuntime, tree: Tree) -> Execution:
    """`runtime` must have the `deps` that any `setup` has given. Raises `workflow_changed`."""
    assert runtime.function is not None
    request = tree.root.request
    try:
        input = runtime.function.load_input(request.input)
    except ValueError:
        raise changed(tree, "has an input that its function's type no longer takes") from None
    context: ToolContext[object] = ToolContext(
        run_id=tree.first_id or tree.id, scope=request.scope, deps=runtime.deps
    )
    function = partial(runtime.function.call, context, input)
    return Execution(function, Tasks(context.run_id), runtime.spec.limits.workflow_steps)


async def check(runtime: AgentRuntime, tree: Tree) -> None:
    """Raise `workflow_changed` if a replay would. It does nothing for any other kind of Run."""
    state = tree.root.program
    if not isinstance(state, WorkflowState) or state.ending:
        return
    hooks = RunHooks(runtime, tree, tree.root, {})
    try:
        await hooks.run_missing_setups()
    except Exception:  # its driver will find that too, and try again later
        return
    execution = new_execution(hooks.runtime_of(tree.root), tree)
    try:
        await replay(execution, tree, state)
    finally:
        await execution.aclose()


async def replay(execution: Execution, tree: Tree, state: WorkflowState) -> None:
    """Raises `workflow_changed`.

    The function may ask for anything in place of a step that a retry has taken back, unless that
    has made a write. The request stays `new`, until the activation at which the journal has it, or
    until the replay is over.
    """
    execution.needs_sites = not all(state.steps)
    replaceable = 0  # how many of the steps so far were taken back, and have not been replaced
    for activation in state.activations:
        event, replacements = activation.event, set(execution.new)
        await execution.activate([_result(state, number) for number in event.delivered])
        end = activation.first + len(event.asked)
        steps, missing = state.steps[activation.first : end], None
        if not all(steps):
            _check_taken_back(execution, tree, state, activation)
        for step, asked in zip(steps, _match(execution, steps, event.asked), strict=True):
            execution.record(asked)
            replaceable += (step is None) - (asked in replacements)
            missing = missing or (None if asked else step)
        if missing:
            raise _differs(
                tree, missing.request, missing.number, _instead(execution, missing.request)
            )
        if len(execution.new) > replaceable or execution.fault:
            has = f"has no step {end + 1} at that point"
            raise changed(tree, f"{has}, but its function now {_instead(execution, None)}")
        if numbers := set(execution.take_canceled()).symmetric_difference(event.canceled):
            number = min(numbers)
            did = "does not cancel that" if number in event.canceled else "cancels that"
            raise _differs(tree, state.step_at(number).request, number, did)
        if execution.ended and (awaited := execution.first_awaited) is not None:
            raise _differs(tree, state.step_at(awaited).request, awaited, _instead(execution, None))
    execution.needs_sites = True


def changed(tree: Tree, difference: str) -> PurraError:
    """`difference` is worded to follow "The Run"."""
    # A retry is checked before it is stored, when the host knows only its origin.
    is_stored = not tree.retry_of or tree.created_at
    run_id, instead = (tree.id, "cancel the") if is_stored else (tree.retry_of, "submit a new")
    message = f"Run {run_id} {difference}. Put the workflow back as it was, or {instead} Run."
    return PurraError("workflow_changed", message)


def _result(state: WorkflowState, number: int) -> tuple[int, Outcome]:
    outcome = state.step_at(number).outcome
    assert outcome is not None
    return number, outcome


def _check_taken_back(
    execution: Execution, tree: Tree, state: WorkflowState, activation: Activation
) -> None:
    """A request with other arguments would get a new step, which would make the write again."""
    asked = {it.request.identity for it in execution.new}
    for number, request in enumerate(activation.event.asked, activation.first):
        is_dropped = state.steps[number] is None and request.identity not in asked
        if is_dropped and rewinds.must_be_asked_again(state, request):
            raise _differs(tree, request, number, _instead(execution, request))


def _match(
    execution: Execution, steps: list[Step | None], recorded: tuple[StepRequest, ...]
) -> list[Asked | None]:
    """For each step, the new request that is the same: from its own branch, or failing that, any.

    So the steps of a `gather` may change places.
    """
    new = list(execution.new)
    if len(new) == len(steps) == 1 and steps[0] and new[0].request.identity == recorded[0].identity:
        return [new[0]]  # the usual case, which needs no grouping
    own = _grouped(new, lambda it: (it.identity, it.branch))
    found = [_take(own, (it.identity, it.branch)) for it in recorded]
    others = _grouped(chain(*own.values()), lambda it: it.identity)
    found = [
        (asked or _take(others, step.request.identity)) if step else None
        for step, asked in zip(steps, found, strict=True)
    ]
    _match_despite_deps(steps, found, list(chain(*others.values())))
    return found


def _match_despite_deps(
    steps: list[Step | None], found: list[Asked | None], unmatched: list[Asked]
) -> None:
    """Fill the gaps in `found`, as far as the first step that nothing matches."""
    for index, step in enumerate(steps):
        if step and not found[index]:
            asked = next((it for it in unmatched if it.differs_only_in_deps(step.request)), None)
            if asked is None:
                return
            found[index] = asked
            unmatched.remove(asked)


def _grouped(requests: Iterable[Asked], key: Callable[[StepRequest], object]) -> _Groups:
    groups: _Groups = {}
    for asked in requests:
        groups.setdefault(key(asked.request), deque()).append(asked)
    return groups


def _take(groups: _Groups, key: object) -> Asked | None:
    return group.popleft() if (group := groups.get(key)) else None


def _differs(tree: Tree, request: StepRequest, number: int, does: str) -> PurraError:
    has = f"has {in_words(request)} as its step {number + 1}"
    return changed(tree, f"{has}, but its function now {does}")


def _instead(execution: Execution, recorded: StepRequest | None) -> str:
    """What the function has done. A blocked Run's reason is listed, so this quotes no value."""
    if fault := execution.fault:
        return f"fails with {fault.code} ({fault.message.partition('. ')[0]})"
    if main := execution.ended:
        error = asyncio.CancelledError() if main.cancelled() else main.exception()
        if isinstance(error, StepRefused):
            return f"fails at its {error.step}"
        return f"raises {type(error).__name__}" if error else "returns"
    asked = [in_words(it.request) for it in execution.new]
    if recorded and in_words(recorded) in asked:
        return "gives that other arguments"
    return f"asks for {asked[0]}" if asked else "does not ask for that"
