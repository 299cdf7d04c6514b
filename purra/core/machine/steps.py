"""What happens next to a Run that plans."""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.state import RunState
from purra.core.values import prompts


def defer_to_plan(run: RunState) -> list[public.Payload]:
    """If this turn asks for a plan, or for a tool that requires one, none of its calls runs."""
    if not (run.may_plan and any(call.tool and call.tool.requires_planning for call in run.calls)):
        return []
    results = [
        private.ToolResult(call.request.call_id, prompts.PLAN_FIRST, True) for call in run.calls
    ]
    return [*results, private.PlanWanted()]


def close_step(run: RunState) -> list[public.Payload]:
    plan = run.plan
    if plan is None or plan.step is None or plan.succeeded is None:
        return []
    return [
        public.StepCompleted(plan.step.id) if plan.succeeded else public.StepFailed(plan.step.id)
    ]


def open_step(run: RunState) -> list[public.Payload]:
    """Ask for a plan if one is wanted, or else start its next step."""
    plan, limits = run.plan, run.agent.limits
    if plan is None or plan.step:
        return []
    if plan.todo:
        return [public.StepStarted(plan.todo[0].id, plan.todo[0].goal)]
    if plan.wanted is None:
        return []
    if plan.repairs > limits.repairs:
        return [private.RunStopping("invalid_plan", f"{plan.problem} That was try {plan.repairs}.")]
    if plan.failed and plan.replans > limits.replans:
        message = (
            f"The step {plan.failed.id!r} failed, and the limit replans ({limits.replans}) allows "
            "no new plan."
        )
        return [private.RunStopping("plan_failed", message)]
    return [public.PlanningStarted(plan.wanted)]
