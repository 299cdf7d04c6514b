"""`Hooks`: the host's own code, which Purra calls at fixed points of a Run."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Generic

from msgspec import Struct

from purra.core.machine.submission import Input
from purra.core.values.checks import check_type
from purra.core.values.messages import Message
from purra.core.values.pending import Pending
from purra.core.values.quotas import Quota
from purra.core.values.typevars import Deps
from purra.core.values.verdicts import Verdict
from purra.models.gateway import ModelGateway, capabilities_of
from purra.process.callbacks import MaybeAsync


class RunContext(Generic[Deps]):
    """The `ctx` argument of a hook or a review. Build one yourself to call a hook in a test.

    `session`, `scope` and `labels` are those given to `submit`. `deps` comes from the Agent, or
    from the `setup` hook.
    """

    __slots__ = ("deps", "labels", "run_id", "scope", "session")

    def __init__(
        self,
        *,
        run_id: str = "run",
        session: str | None = None,
        scope: Any = None,
        labels: Mapping[str, str] | None = None,
        deps: Any = None,
    ) -> None:
        self.run_id = run_id
        self.session = session
        # These are copies, since changes are not stored.
        self.scope = deepcopy(scope)
        self.labels = dict(labels or {})
        self.deps: Deps = deps


class Setup(Struct, frozen=True):
    """What the `setup` hook returns, to give one Run its own model, instructions or `deps`.

    A field that is None keeps the Agent's value. You keep and close the `model`. The `quotas` apply
    to the Run and its sub-agents.
    """

    model: ModelGateway | None = None
    instructions: str | None = None
    deps: Any = None
    quotas: Sequence[Quota] = ()

    def __post_init__(self) -> None:
        check_type("Setup.instructions", self.instructions, str | None, "a string")
        check_type("Setup.quotas", self.quotas, list | tuple, "a list of Quotas")
        for quota in self.quotas:
            check_type("Each of Setup.quotas", quota, Quota, "a Quota")
        if self.model is not None:
            capabilities_of(self.model)

    def __repr__(self) -> str:
        return "Setup(...)"  # its fields may hold a tenant's keys


class Hooks(Struct, frozen=True):
    """Your own functions (callbacks, guardrails), which Purra calls at fixed points of a Run.

    Each may be plain or async, and returns None to change nothing. See `docs/hooks.md`.

    - `setup(ctx)` is called whenever a process starts or continues the Run. It returns a `Setup`.
    - `on_input(ctx, messages)` is called before input is stored. It may return other input, or
      raise `Refused`.
    - `review(ctx, tool, arguments)` is called before a tool call. It returns `Allow`, `Ask` or
      `Deny`.
    - `on_result(ctx, tool, content)` is called before a tool's result is stored. It may return
      other content.
    - `on_output(ctx, output)` is called before the answer is published. It may return another
      answer, or raise `Refused`.
    - `on_pending(ctx, item)` is called at least once for each item that waits for a decision. Use
      it to notify somebody.
    """

    setup: Callable[[RunContext[Any]], MaybeAsync[Setup | None]] | None = None
    on_input: Callable[[RunContext[Any], list[Message]], MaybeAsync[Input | None]] | None = None
    review: Callable[[RunContext[Any], str, dict[str, Any]], MaybeAsync[Verdict | None]] | None = (
        None
    )
    on_result: Callable[[RunContext[Any], str, Any], object] | None = None
    on_output: Callable[[RunContext[Any], Any], object] | None = None
    on_pending: Callable[[RunContext[Any], Pending], object] | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            check_type(f"Hooks.{name}", getattr(self, name), Callable | None, "a function")

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(name for name in self.__struct_fields__ if getattr(self, name) is not None)
