"""Calls the hooks that cover one Run, and makes each guard fail closed.

An exception from a hook goes to the log, and its text nowhere else: it may quote the very thing
that the hook was there to keep out of the store.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from purra.core.machine import submission
from purra.core.machine.state import RunState, Tree
from purra.core.values import prompts
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError, Refused
from purra.core.values.messages import Content, Message
from purra.core.values.tool_results import readings, to_content, unquoted
from purra.engine.runtime import AgentRuntime
from purra.hooks import RunContext, Setup
from purra.process import callbacks

_log = logging.getLogger("purra")


class BadReturn(TypeError):
    """A hook returned the wrong type. The message is ours, and so is safe to show."""

    def __init__(self, hook: str, wanted: str, value: object) -> None:
        kind = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        super().__init__(f"{hook} must return {wanted} or None, not {kind}")


class RunHooks:
    """The hooks of a Run's own Agent and of those above it. `runtime` is the root's."""

    def __init__(
        self, runtime: AgentRuntime, tree: Tree, run: RunState, setups: Mapping[str, Setup]
    ) -> None:
        self._runtime, self._tree, self.run, self._setups = runtime, tree, run, setups

    def context(self, run: RunState) -> RunContext[Any]:
        tree = self._tree
        return RunContext(
            run_id=run.id,
            session=tree.session,
            scope=run.request.scope,
            labels=tree.root.request.labels,
            deps=self.runtime_of(run).deps,
        )

    def covering(self, name: str) -> Iterator[tuple[Callable[..., Any], RunState]]:
        """Each such hook, from the Run's own up to the root's.

        A shared guard comes once for each distinct `deps`, since its verdict may depend on them.
        A shared `on_pending` comes once.
        """
        seen = []
        for run in self._known_path():
            runtime = self.runtime_of(run)
            hook = getattr(runtime.hooks, name)
            use = hook, None if name == "on_pending" else id(runtime.deps)
            if hook is not None and use not in seen:
                seen.append(use)
                yield hook, run

    async def call_setup(self, run: RunState) -> Setup:
        runtime = self.runtime_of(run)
        assert runtime.hooks.setup is not None
        setup = await callbacks.call(runtime.hooks.setup, self.context(run))
        if not isinstance(setup, Setup | None):
            raise BadReturn("setup", "a Setup", setup)
        if setup and setup.model and runtime.tools:
            runtime.with_setup(setup).require("tools", "cannot call tools")
        return setup or Setup()

    async def run_missing_setups(self) -> None:
        """Call each `setup` that has not been, for a hook that runs where `decide` has not."""
        for run in reversed(self._known_path()):
            if run.id not in self._setups and self.runtime_of(run).hooks.setup:
                self._setups = {**self._setups, run.id: await self.call_setup(run)}

    async def filter_result(self, tool: str, content: Content) -> Content:
        """Pass it through each `on_result`. It raises what one of those does."""
        for hook, run in self.covering("on_result"):
            # In a workflow, a hook gets a string with no quotes, and any other value as JSON text.
            agent, given = self.run.agent, content
            if agent.is_workflow and isinstance(content, str):
                given = unquoted(content)
                agent = replace(agent, is_workflow=isinstance(readings(content)[0], str))
            if (other := await callbacks.call(hook, self.context(run), tool, given)) is not None:
                content = to_content(other, agent)
        return content

    async def filter_or_withhold(self, tool: str, content: Content) -> Content:
        """As `filter_result`, for a call that has had its effect, and so must be given a result."""
        try:
            return await self.filter_result(tool, content)
        except Exception as error:
            log_failure(self.run.id, "on_result", error)
            return prompts.RESULT_WITHHELD

    def _known_path(self) -> list[RunState]:
        """The Run and those above it, less any whose sub-agent a deploy has taken away."""
        tree = self._tree
        return [it for it in tree.path_to_root(self.run) if self._runtime.reaches(tree, it)]

    def runtime_of(self, run: RunState) -> AgentRuntime:
        return self._runtime.for_run(self._tree, run, self._setups)


async def filter_input(
    hook: Callable[..., Any], context: RunContext[Any], agent: AgentSpec, input: tuple[Message, ...]
) -> tuple[Message, ...]:
    """Pass it through `on_input`. Raises `input_refused` or `hook_failed`."""
    try:
        other = await callbacks.call(hook, context, list(input))
        if not isinstance(other, str | list | tuple | None):
            raise BadReturn("on_input", "a list of messages", other)
        return input if other is None else submission.to_messages(agent, other)
    except Refused:
        raise
    except Exception as error:
        raise failure(context.run_id, "on_input", error) from None


def failure(run_id: str, hook: str, error: BaseException) -> PurraError:
    log_failure(run_id, hook, error)
    if isinstance(error, BadReturn):
        return PurraError("hook_failed", f"The hook {error}.")
    message = f"The hook {hook} failed with {type(error).__name__}. The log has its traceback."
    return PurraError("hook_failed", message)


def log_failure(run_id: str, hook: str, error: BaseException) -> None:
    _log.warning("The hook %s of Run %s raised", hook, run_id, exc_info=error)
