"""The fold, for context, compaction and plans."""

from typing import Any

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.state import Planning, RunState, Tree
from purra.core.values import prompts, tokens
from purra.core.values.messages import Message


def _begin(tree: Tree, run: RunState, event: object) -> None:
    run.chore = True


def _end(tree: Tree, run: RunState) -> None:
    tree.crashes = 0
    run.chore = False
    run.replies = {}


def _task_requested(tree: Tree, run: RunState, event: private.TaskRequested) -> None:
    run.task = event


def _task_failed(tree: Tree, run: RunState, event: private.TaskFailed) -> None:
    run.task = run.failure = None
    run.failures = 0


def _gathered(tree: Tree, run: RunState, event: private.ContextGathered) -> None:
    _end(tree, run)
    run.gathered = True
    if event.text:
        # After the session's history, which providers have cached, and before the Run's input.
        window = run.window
        message = window.pinned["material"] = Message("user", prompts.material(event.text))
        start = len(window.messages) - len(run.order.input)
        asked = [n for n, it in enumerate(run.order.input) if it.role == "user"]
        window.messages.insert(start + (asked[-1] if asked else 0), message)
        window.tokens += tokens.of_message(message)


def _compacting(tree: Tree, run: RunState, event: private.ContextCompacting) -> None:
    run.chore = True
    if event.forced:
        run.failure, run.failures = None, 0


def _compacted(
    tree: Tree, run: RunState, event: private.ContextCompacted | private.ContextKept
) -> None:
    _end(tree, run)
    window = run.window
    if isinstance(event, private.ContextCompacted):
        window.messages, window.tokens = list(event.messages), tokens.of_messages(event.messages)
        window.inherited, window.undercount = None, 0
        window.overflowed = event.forced
    window.compacted_at = run.input_tokens


def _plan(run: RunState) -> Planning:
    assert run.plan is not None
    return run.plan


def _plan_wanted(tree: Tree, run: RunState, event: private.PlanWanted) -> None:
    run.plan = Planning("start")


def _plan_rejected(tree: Tree, run: RunState, event: private.PlanRejected) -> None:
    _end(tree, run)
    plan = _plan(run)
    plan.wanted, plan.problem = "repair", event.problem
    plan.repairs += 1


def _planned(tree: Tree, run: RunState, event: public.PlanningCompleted) -> None:
    _end(tree, run)
    plan = _plan(run)
    plan.wanted = plan.problem = plan.failed = None
    plan.todo, plan.repairs = list(event.steps), 0


def _step_started(tree: Tree, run: RunState, event: public.StepStarted) -> None:
    plan = _plan(run)
    step = plan.step = plan.todo.pop(0)
    plan.stumbled = False
    run.offer({name: tool for name, tool in run.granted.items() if name in step.tools})
    run.window.pinned["step"] = Message("user", prompts.step(step.goal, last=not plan.todo))
    run.say(run.window.pinned["step"])


def _step_ended(tree: Tree, run: RunState, event: public.StepCompleted | public.StepFailed) -> None:
    plan = _plan(run)
    assert plan.step is not None
    if isinstance(event, public.StepCompleted):
        plan.done.append(plan.step)
    else:
        plan.wanted, plan.failed, plan.todo = "replan", plan.step, []
        plan.replans += 1
    plan.step = plan.succeeded = None
    run.offer({})


CHANGES: dict[type, Any] = {
    private.TaskRequested: _task_requested,
    private.TaskFailed: _task_failed,
    private.ContextGathering: _begin,
    private.ContextGathered: _gathered,
    private.ContextCompacting: _compacting,
    private.ContextCompacted: _compacted,
    private.ContextKept: _compacted,
    private.PlanWanted: _plan_wanted,
    public.PlanningStarted: _begin,
    private.PlanRejected: _plan_rejected,
    public.PlanningCompleted: _planned,
    public.StepStarted: _step_started,
    public.StepCompleted: _step_ended,
    public.StepFailed: _step_ended,
}
