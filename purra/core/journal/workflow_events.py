"""The payloads of the private events that only a workflow's Runs have.

They are stored under the same rules as those in `public_events.py`.
"""

from typing import Any, Literal

from msgspec import Struct

from purra.core.journal.private_payload import PrivatePayload
from purra.core.values.budgets import Budgets
from purra.core.values.messages import Content

# Each is the name of the method of `Flow` that asks for it.
StepKind = Literal["call", "run", "step", "sleep", "undo"]
# One of a function's tasks. Its own is (), and (2, 1) is the first that its second task has made.
Branch = tuple[int, ...]


class StepRequest(Struct, frozen=True, omit_defaults=True):
    """What a workflow's function has asked for.

    `digest` is that of its arguments, less those whose names or positions are in `from_deps`.
    A "call" or a "run" is a tool call, with the fields of a `CheckedCall`.

    Three fields tell two requests apart that are otherwise the same. `branch` is the task
    that has asked, and `site` stands for its place in the code. It `is_cleanup` if an exception was
    being handled there, and `cleans_up_after` the steps whose failures led to that exception.
    """

    method: StepKind
    name: str = ""
    digest: str = ""
    seconds: float = 0.0
    branch: Branch = ()
    site: int = 0
    is_cleanup: bool = False
    cleans_up_after: tuple[int, ...] = ()
    from_deps: tuple[str | int, ...] = ()
    call_id: str = ""
    arguments: str = ""
    fault: tuple[str, str] | None = None
    key: str | None = None

    @property
    def identity(self) -> tuple[str, str, str, float]:
        """What another request must share with this one, to be given its result."""
        return self.method, self.name, self.digest, self.seconds


class WorkflowUnloaded(PrivatePayload, tag="workflow.unloaded", frozen=True):
    """The Run has a new driver, which must replay the function before it does any work."""


class WorkflowResumed(PrivatePayload, tag="workflow.resumed", frozen=True):
    """The function is to run, until it can only wait for its steps."""


class WorkflowPaused(PrivatePayload, tag="workflow.paused", frozen=True):
    """The function has ended, or can only wait for its steps."""


class WorkflowAdvanced(PrivatePayload, tag="workflow.advanced", frozen=True):
    """One activation of the function. Steps are numbered from 0, in the order of `asked`.

    It was given the results of the steps in `delivered`, in that order. It then `asked` for new
    ones, and stopped waiting for those in `canceled`.
    """

    delivered: tuple[int, ...] = ()
    asked: tuple[StepRequest, ...] = ()
    canceled: tuple[int, ...] = ()


class WorkflowReturned(PrivatePayload, tag="workflow.returned", frozen=True):
    output: Any = None


class WorkflowRaised(PrivatePayload, tag="workflow.raised", frozen=True):
    """The function has raised, or has broken a rule.

    The exception is the failure of the steps in `causes`, or was raised `from` that. Or else it was
    raised while the failure of those in `handled` was being handled.

    `activation` is the index of the one in which it arose, unless it is just a step's failure. That
    is before the last if a `finally` block then took steps.
    """

    message: str
    detail: str = ""
    causes: tuple[int, ...] = ()
    handled: tuple[int, ...] = ()
    code: str = "workflow_failed"
    activation: int | None = None


class StepResult(PrivatePayload, tag="step.result", frozen=True):
    """The outcome of a step that is not a tool call. With a `code`, it has failed."""

    step_id: str
    content: Content = ""
    code: str | None = None


class ChildReopened(PrivatePayload, tag="child.reopened", frozen=True):
    """In a retry, the call's child Run goes on from where it was stopped."""

    call_id: str
    budgets: Budgets
