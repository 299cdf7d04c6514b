"""The interface of a planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from purra.core.values.messages import Message
from purra.core.values.model import ModelCapabilities, ToolSpec
from purra.core.values.plans import Plan, PlanStep
from purra.process.callbacks import MaybeAsync


class Tasks(Protocol):
    """Lets a planner call the Run's model. Your `planner_factory` is given one.

    The calls count toward the Run's budgets, and are stored in its journal.
    """

    @property
    def capabilities(self) -> ModelCapabilities:
        """What the Run's model can do."""
        ...

    async def call(
        self,
        messages: Sequence[Message],
        *,
        output_schema: dict[str, Any] | None = None,
        max_generation_tokens: int | None = None,
        on_text: Callable[[str, int], object] | None = None,
    ) -> str:
        """Call the model, with retries, and return its whole reply. Raises `ModelError`.

        `on_text(fragment, attempt)` is called on the event loop as each fragment arrives. After a
        crash, a call that had finished returns its stored reply.
        """
        ...

    def progress(self, text: str) -> None:
        """Publish a note for the user, as a `planning.progress` event."""
        ...


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanRequest:
    """What a `Planner` is asked to plan: the conversation, and the tools that steps may use.

    To replan, return only the remaining steps, since those in `done` never run again. `failed` is
    the step whose failure caused the replan. It is None if the cause is a new message, which is
    then last in `messages`. `problem` says why your last plan was refused.
    """

    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    max_steps: int
    done: Sequence[PlanStep] = ()
    failed: PlanStep | None = None
    problem: str | None = None


class Planner(Protocol):
    """The interface of a custom planner, which splits a request into steps.

    `Agent(planner_factory=...)` takes a function of `Tasks` that returns one. See
    `docs/planning.md`.
    """

    def plan(self, request: PlanRequest) -> MaybeAsync[Plan]:
        """Return a plan. To be asked again, raise `PurraError("invalid_plan", problem)`."""
        ...


PlannerFactory = Callable[[Tasks], MaybeAsync[Planner]]
