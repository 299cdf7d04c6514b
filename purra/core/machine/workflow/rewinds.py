"""How a retry goes on from the step that failed.

A function cannot be made to forget an exception. So a retry takes back the history from the
activation that was given the failure, and the function takes another path from there.

No settled step may run again on that path. Each step that was taken back is kept as a *spare*, and
a request that is the same as a spare's is given that step, with its outcome. Only a step whose
failure ended the Run, or that was canceled, is repeated.

The other branches must take the same paths as before, whichever of their steps won a race. So the
activations that were taken back are played again in their old order, before any work starts.
"""

from collections.abc import Iterable

from purra.core.journal.workflow_events import StepRequest, WorkflowRaised
from purra.core.machine.workflow import steps
from purra.core.machine.workflow.state import Step, WorkflowState

# Decisions


def next_delivery(flow: WorkflowState) -> list[Step]:
    """The steps whose results the next activation is to be given, in order."""
    if not flow.rewound:
        return list(flow.undelivered.values())
    return [it for it in flow.rewound[0] if flow.undelivered.get(it.number) is it]


# Changes


def rewind(flow: WorkflowState, raised: WorkflowRaised) -> None:
    """With no step for a cause, only the last activation is taken back."""
    causes, last = set(raised.causes), len(flow.activations) - 1
    start = next(
        (n for n, it in enumerate(flow.activations) if not causes.isdisjoint(it.event.delivered)),
        last,
    )
    first, taken_back = flow.activations[start].first, set(causes)
    for number in causes:
        flow.step_at(number).may_repeat = True
    rewound = []
    for activation in flow.activations[start:]:
        event = activation.event
        asked = range(activation.first, activation.first + len(event.asked))
        rewound.append(_steps(flow, event.delivered))
        taken_back.update(asked, event.canceled)
    owed = [*(step for it in rewound for step in it), *flow.undelivered.values()]
    flow.undelivered = {step.number: step for step in owed}
    for step in _steps(flow, sorted(taken_back)):
        steps.cancel(flow, step)
        flow.steps[step.number] = None
        if step.request.method != "undo":
            flow.spares.setdefault(step.request.identity, {})[step.id] = step
    flow.rewound.extendleft(reversed(rewound))
    del flow.activations[start:], flow.steps[first:]
    flow.ending = None


def take_spare(flow: WorkflowState, request: StepRequest) -> Step | None:
    """The step that answers this request, unless that needs a new one."""
    if not (spares := flow.spares.get(request.identity)):
        return None
    if (step := _best_match(spares.values(), request)) is None:
        return None
    del spares[step.id]
    child = step.call.child if step.call else None
    if step.may_repeat and child is None:
        return None
    step.number, step.request = len(flow.steps), request
    if step.outcome is None:
        del flow.canceled[step.id]
        step.may_repeat = child is not None and child.stop is not None
    elif step.may_repeat:
        reopen_child(flow, step)
    else:
        flow.undelivered[step.number] = step
    return step


def _best_match(spares: Iterable[Step], request: StepRequest) -> Step | None:
    """Equal requests, such as for a new id, come from other branches and from `finally` blocks.

    A write matches wherever it is asked for, so that it is never made again.
    """
    fallback = None
    for step in spares:
        old = step.request
        if old.is_cleanup and old.site != request.site and not step.may_write:
            continue
        if old.branch == request.branch:
            return step
        fallback = fallback or step
    return fallback


def reopen_child(flow: WorkflowState, step: Step) -> None:
    """A new child would make the old one's writes again."""
    step.outcome, step.may_repeat = None, False
    flow.open[step.id] = flow.ready[step.id] = step


def pass_activation(flow: WorkflowState) -> None:
    """Move on to the next activation that was taken back, and that still has a result to give."""
    flow.rewound.popleft()
    while flow.rewound and not next_delivery(flow):
        flow.rewound.popleft()


def _steps(flow: WorkflowState, numbers: Iterable[int]) -> list[Step]:
    return [step for number in numbers if (step := flow.steps[number])]
