"""What happens next to a Run that plans."""

from purra.core import payloads as p
from purra.core import prompts
from purra.core import records as r
from purra.core.state import RunState


def defer_to_plan(run: RunState) -> list[p.Payload]:
    """If this turn asks for a plan, or for a tool that requires one, none of its calls runs."""
    if not (run.may_plan and any(call.tool and call.tool.requires_planning for call in run.calls)):
        return []
    results = [r.ToolResult(call.request.call_id, prompts.PLAN_FIRST, True) for call in run.calls]
    return [*results, r.PlanWanted()]


def close_step(run: RunState) -> list[p.Payload]:
    plan = run.plan
    if plan is None or plan.step is None or plan.succeeded is None:
        return []
    return [p.StepCompleted(plan.step.id) if plan.succeeded else p.StepFailed(plan.step.id)]


def open_step(run: RunState) -> list[p.Payload]:
    """Ask for a plan if one is wanted, or else start its next step."""
    plan, limits = run.plan, run.agent.limits
    if plan is None or plan.step:
        return []
    if plan.todo:
        return [p.StepStarted(plan.todo[0].id, plan.todo[0].goal)]
    if plan.wanted is None:
        return []
    if plan.repairs > limits.repairs:
        return [r.RunStopping("invalid_plan", f"{plan.problem} That was try {plan.repairs}.")]
    if plan.failed and plan.replans > limits.replans:
        message = (
            f"The step {plan.failed.id!r} failed, and the limit replans ({limits.replans}) allows "
            "no new plan."
        )
        return [r.RunStopping("plan_failed", message)]
    return [p.PlanningStarted(plan.wanted)]
