"""Agent: a configuration, and the ways to run it."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from copy import copy
from datetime import datetime
from typing import Any, TypedDict, Unpack, get_args

import anyio
from msgspec import structs

from purra.context.providers import Context
from purra.core.journal.events import Event
from purra.core.machine import submission
from purra.core.machine.forks import check_may_fork
from purra.core.machine.submission import Input
from purra.core.values.budgets import Budgets
from purra.core.values.checks import (
    check_choice,
    check_count,
    check_name,
    check_seconds,
    check_type,
)
from purra.core.values.config import (
    AfterFailedWrite,
    AgentSpec,
    IfBusy,
    OnChange,
    PlanningMode,
    Presentation,
)
from purra.core.values.errors import PurraError
from purra.core.values.limits import Limits, Retries
from purra.core.values.snapshot import RunResult
from purra.core.values.typevars import Output, TypeForm
from purra.engine import forks, journals
from purra.engine.drivers import Drivers
from purra.engine.runtime import AgentRuntime, AgentTool
from purra.hooks import Hooks
from purra.models.fallback import gateways_of
from purra.models.gateway import ModelGateway, capabilities_of
from purra.planning.model_planner import ModelWorkPlanner
from purra.planning.protocol import PlannerFactory
from purra.repositories.protocol import RunRepository
from purra.run import Run, unattended
from purra.run.submitter import Submitter
from purra.run.unattended import Approver
from purra.run.unstored_repository import UnstoredRepository
from purra.runner import Runner
from purra.tools.base import Tool
from purra.tools.shapes import Shape


class RunOptions(TypedDict, total=False):
    """The options of `submit` that `invoke` and `stream` take too."""

    scope: Any
    allowed_tools: Iterable[str] | None
    planning_mode: PlanningMode
    max_generation_tokens: int | None
    result_capacity_target_tokens: int | None
    labels: Mapping[str, str] | None


class Agent(Runner[Output]):
    """A model with its instructions and tools. Each job that you give it is a `Run`.

    One Agent serves any number of Runs at once. Close it with `aclose` or `async with`, and then
    close the gateway and the repository yourself. See `docs/runs.md`.

    - `model` is a gateway, such as `purra.models.from_name` returns, or a `Fallback` of several.
    - `name` is stored with each Run. A worker takes only the Runs with its Agent's name.
    - `repository` stores the Runs. The default keeps them in memory, so they end with the process.
    - `budgets` apply to each Run that is not given its own.
    - `output_type` makes the answer a validated value of that type (structured output), instead of
      text. A type with no JSON Schema raises `invalid_schema`.
    - `response_presentation` says how the answer is written and streamed: see `Presentation`.
    - `planner_factory` turns planning on. Pass `ModelWorkPlanner`, or a factory of your own.
    - `context` adds your own background material to each Run, and controls compaction.
    - `deps` holds live objects, such as a database client. Tools and hooks get it as `ctx.deps`,
      and it is never stored.
    - `retries` says how a failed model call is retried. A number is `Retries.max_retries`.
    - `lease_s` is how long other processes wait before they take over a crashed process's Run.
    - `on_change` says whether to "refuse" or "adopt" a Run that began with another model or other
      tools. An Agent never adopts a Run from a higher `version`. See `docs/deploys.md`.
    - `after_failed_write="skip"` skips the remaining writes of a model's reply once one has failed.
    """

    def __init__(
        self,
        model: ModelGateway,
        *,
        name: str = "agent",
        instructions: str | None = None,
        tools: Iterable[Tool] = (),
        repository: RunRepository | None = None,
        budgets: Budgets | None = None,
        output_type: type[Output] | TypeForm[Output] | None = None,
        response_presentation: Presentation = "model_live",
        planner_factory: PlannerFactory | None = None,
        context: Context | None = None,
        deps: Any = None,
        retries: Retries | int = Retries(),  # noqa: B008 (frozen)
        limits: Limits = Limits(),  # noqa: B008 (frozen)
        lease_s: float = 15.0,
        on_change: OnChange = "refuse",
        version: int = 0,
        hooks: Hooks | None = None,
        after_failed_write: AfterFailedWrite = "continue",
    ) -> None:
        check_type("tools", tools, Iterable, "a list of tools")
        tools = tuple(tools)
        self._arguments = {
            key: value for key, value in locals().items() if key not in ("self", "__class__")
        }
        check_name("An Agent's name", name)
        check_choice("response_presentation", response_presentation, get_args(Presentation))
        check_seconds("lease_s", lease_s)
        check_type("instructions", instructions, str | None, "a string")
        check_type("budgets", budgets, Budgets | None, "a Budgets")
        check_type("retries", retries, Retries | int, "a number, or a Retries")
        check_type("planner_factory", planner_factory, Callable | None, "a class or a function")
        check_type("context", context, Context | None, "a Context")
        check_type("limits", limits, Limits, "a Limits")
        check_choice("on_change", on_change, get_args(OnChange))
        check_count("version", version)
        check_type("hooks", hooks, Hooks | None, "a Hooks")
        check_choice("after_failed_write", after_failed_write, get_args(AfterFailedWrite))
        hooks, adopts = hooks or Hooks(), on_change == "adopt"
        gateways = gateways_of(model)
        output, context = _output_shape(output_type), context or Context()
        spec = AgentSpec(
            name,
            capabilities_of(model),
            response_presentation,
            instructions,
            retries=retries if isinstance(retries, Retries) else Retries(max_retries=retries),
            limits=limits,
            output_schema=output.schema if output else None,
            plans=planner_factory is not None,
            gathers=bool(context.providers),
            compacts=bool(context.compact),
            fallbacks=tuple(gateway.capabilities for gateway in gateways[1:]),
            version=version,
            hooks=hooks._names,
            skips_after_failed_write=after_failed_write == "skip",
        )
        runtime = AgentRuntime(
            spec, model, gateways, {}, deps, output, planner_factory, context, adopts, hooks
        )
        runtime.add_tools(tools)
        if spec.fallbacks:
            _check_fallbacks(runtime, budgets)
        super().__init__(runtime, repository, budgets, lease_s)

    @property
    def model(self) -> ModelGateway:
        """The gateway that the Agent was given."""
        assert self._runtime.model is not None
        return self._runtime.model

    def replace(self, **changes: Any) -> "Agent[Output]":
        """Return a copy of this Agent, with some of the constructor's arguments changed.

        The copy has the same class, and shares the repository unless you pass another.
        """
        now: dict[str, Any] = {"repository": self.repository, "tools": self._runtime.tools.values()}
        other = copy(self)
        Agent.__init__(other, **{**self._arguments, **now, **changes})
        return other

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        allowed_tools: Iterable[str] | None = None,
        budgets: Budgets | None = None,
    ) -> Tool:
        """Return a tool that lets another Agent use this one as a sub-agent.

        The tool has one argument, `task`, and each call starts a child Run. `name` defaults to this
        Agent's name, and `allowed_tools` names the tools that the child may use. The child spends
        from its parent's budgets, up to `budgets` or else this Agent's own.
        """
        check_type("budgets", budgets, Budgets | None, "a Budgets")
        check_type("description", description, str | None, "a string")
        if allowed_tools is not None:
            known = [name for runtime in self._runtime.with_sub_agents() for name in runtime.tools]
            allowed_tools = submission.check_allowed_tools(known, allowed_tools)
        description = description or (
            f"Hand a task to the agent {self.name!r}, and get its answer. It sees nothing of this "
            "conversation, so put all that it needs in the task."
        )
        budgets = budgets or self._budgets
        return AgentTool(self._runtime, name or self.name, description, allowed_tools, budgets)

    def add_tools(self, *tools: Tool) -> None:
        """Add tools before the first Run. Use this for Agents that are each other's sub-agents."""
        self._runtime.add_tools(tools)

    async def submit(
        self,
        input: Input,
        *,
        budgets: Budgets | None = None,
        run_id: str | None = None,
        session: str | None = None,
        scope: Any = None,
        allowed_tools: Iterable[str] | None = None,
        planning_mode: PlanningMode = "auto",
        max_generation_tokens: int | None = None,
        result_capacity_target_tokens: int | None = None,
        start: bool = True,
        if_busy: IfBusy = "refuse",
        start_at: datetime | None = None,
        priority: int = 0,
        labels: Mapping[str, str] | None = None,
    ) -> Run[Output]:
        """Store a new Run, start it in the background, and return its handle.

        Cancelling this call does not stop the Run.

        - `input` is a string or a list of messages, each a `Message` or a dict in OpenAI's format.
        - `budgets` must be given here or to the Agent. Otherwise this raises `budgets_required`.
        - `run_id` is an idempotency key: submitting it again returns the same Run. With another
          input, scope or labels, that raises `run_conflict`.
        - `session` names a conversation. The Run starts from the messages of its earlier Runs.
        - `if_busy` applies if the session has an active Run. "refuse" raises `session_busy`,
          "queue" starts after that Run, "steer" sends it the input, and "interrupt" cancels it.
        - `scope` is your JSON data, such as the tenant. Tools and hooks see it, and the model does
          not. A session raises `session_conflict` for a scope other than its first.
        - `labels` are short strings by which `list_runs` can find the Run.
        - `allowed_tools` names the tools that this Run may use. The default is all of them.
        - `max_generation_tokens` limits each model call. `result_capacity_target_tokens` only tells
          the model what size of answer to aim for.
        - `start=False` leaves the Run to a worker. Workers take a higher `priority` first.
        - `start_at` schedules the Run for later. It needs a time zone.
        """
        request = submission.validate(
            self._runtime.agents,
            input,
            self._default_budgets() if budgets is None else budgets,
            scope=scope,
            allowed_tools=allowed_tools,
            planning_mode=planning_mode,
            max_generation_tokens=max_generation_tokens,
            result_capacity_target_tokens=result_capacity_target_tokens,
            labels=labels,
            priority=priority,
        )
        submitter = Submitter(
            self._drivers,
            request,
            run_id=run_id,
            session=session,
            start=start,
            start_at=start_at,
            if_busy=if_busy,
        )
        return Run(await submitter.submit())

    async def invoke(
        self,
        input: Input,
        *,
        approver: Approver | None = None,
        budgets: Budgets | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[Output]:
        """Run the Agent to the end and return the result, without storing the Run.

        Raises `RunFailed` if the Run fails. Cancelling this call stops the work.

        `approver(pending)` returns whether to approve each call that needs approval. This Run
        cannot wait for anything else, and fails where a stored one would wait. `budgets` defaults
        to the Agent's, or else to `Budgets(None)`. The other options are those of `submit`.
        """
        async with self._unstored(input, approver, budgets, options) as run:
            return await unattended.result(run, approver)

    async def stream(
        self,
        input: Input,
        *,
        approver: Approver | None = None,
        budgets: Budgets | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncGenerator[Event, None]:
        """Run the Agent and yield its public events and `output.final`, without storing the Run.

        It takes the arguments of `invoke`. If the Run fails, the last event is `run.failed`, and
        nothing is raised. Closing the iterator stops the work.
        """
        async with (
            self._unstored(input, approver, budgets, options) as run,
            aclosing(unattended.events(run, approver)) as events,
        ):
            async for event in events:
                yield event

    async def fork(
        self,
        run_id: str,
        *,
        input: Input | None = None,
        session: str | None = None,
        budgets: Budgets | None = None,
    ) -> Run[Output]:
        """Start a new Run from the beginning of an ended one, to regenerate, edit or branch.

        It uses the same messages, unless you pass a new `input`. The session is rewound to that
        point; with a new `session`, the conversation branches and the old session is unchanged.

        If the fork asks for a write that was already made, it gets the recorded result. Other calls
        to that tool need approval. Raises `session_busy` or `run_active` if a related Run is
        active, and `outcome_uncertain` if a write is uncertain. See `docs/conversations.md`.
        """
        drivers = self._drivers
        drivers.check_open()
        origin = await journals.load(drivers.repository, run_id)
        check_may_fork(origin, self._runtime.agents, adopts=self._runtime.adopts)
        request = submission.validate_fork(self._runtime.agents, origin, input, budgets)
        session = origin.session if session is None else session
        submitter = Submitter(drivers, request, session=session)
        if input is not None or "on_input" not in origin.root.agent.hooks:
            await submitter.filter_input()
        rewound = await forks.rewind(drivers.repository, origin, session, self._runtime.agents)
        return Run(await submitter.create(rewound))

    @asynccontextmanager
    async def _unstored(
        self, input: Input, approver: Approver | None, budgets: Budgets | None, options: RunOptions
    ) -> AsyncIterator[Run[Output]]:
        """A Run in a repository of its own, which is dropped when the block is left."""
        self._drivers.check_open()
        check_type("approver", approver, Callable | None, "a function of the pending call")
        if unknown := sorted(options.keys() - RunOptions.__optional_keys__):
            raise TypeError(f"invoke and stream have no option {unknown[0]!r}. Try submit.")
        if budgets is None:
            budgets = self._budgets_or_default
        request = submission.validate(self._runtime.agents, input, budgets, **options)
        request = structs.replace(request, unstored=True)
        repository = UnstoredRepository(self.repository, self._drivers.lease_s)
        drivers = Drivers(repository, self._runtime, self._drivers.lease_s)
        self._unstored_drivers[drivers] = None
        try:
            yield Run(await Submitter(drivers, request).submit())
        finally:
            del self._unstored_drivers[drivers]
            with anyio.CancelScope(shield=True):
                await drivers.aclose()
                await repository.settle_open_calls()


def _check_fallbacks(runtime: AgentRuntime, budgets: Budgets | None) -> None:
    """A single model's lack shows in the first Run, but a fallback's only in an outage."""
    if budgets and budgets._counts_tokens:
        runtime.require("reports_usage", "reports no token usage, which a token budget needs")
    if runtime.planner_factory is ModelWorkPlanner:
        runtime.require("streaming", "does not stream, which ModelWorkPlanner needs")


def _output_shape(output_type: object) -> Shape | None:
    if output_type is None or output_type is str:
        return None
    try:
        shape = Shape(output_type, "the output")
        if not shape.schema:
            raise TypeError("it allows any value. Leave it out, or name the type")
    except TypeError as error:
        raise PurraError("invalid_schema", f"output_type has no usable schema: {error}.") from None
    return shape
