"""The commands that bring the host's own data into a Run, which must first be checked or filtered.

A command is checked again if its Run has moved meanwhile, but a hook is asked only once.
"""

from collections.abc import Mapping
from typing import Any

from purra.core.journal.private_events import MessageStored, ToolDelivered
from purra.core.journal.public_events import Payload
from purra.core.machine import commands, submission
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.submission import Input
from purra.core.values import jsontext
from purra.core.values.errors import PurraError, Refused, invalid
from purra.core.values.messages import Content, Message
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.tool_results import readings, to_content
from purra.engine import hook_calls
from purra.engine.hook_calls import RunHooks
from purra.engine.runtime import AgentRuntime
from purra.tools import typed_json
from purra.tools.base import schema_check


class HostCommand:
    """Makes one command. `runtime` is None for a handle that has no Agent."""

    def __init__(self, runtime: AgentRuntime | None, by: str | None) -> None:
        self._runtime, self._by = runtime, by
        self._filtered_result: Content | None = None
        self._filtered_input: tuple[Message, ...] | None = None
        self._attempt = 0

    def approve(
        self, call_id: str, arguments: Mapping[str, Any] | None, tree: Tree
    ) -> list[Payload]:
        call, amended = commands.find_call(tree, call_id), None
        if arguments is not None:
            amended = submission.amended_arguments(arguments, tree.runs[call.run_id].agent.limits)
            self._check_arguments(tree, call, amended)
        return commands.approve(tree, call_id, amended, by=self._by)

    async def answer(self, call_id: str, value: object, tree: Tree) -> list[Payload]:
        commands.check_is_question(tree, call_id)  # or a user could show `on_result` any result
        content = await self._result(tree, call_id, value)
        return commands.answer(tree, call_id, content, by=self._by)

    async def resolve(
        self, call_id: str, result: object, error: str | None, tree: Tree
    ) -> list[Payload]:
        call, value = commands.find_call(tree, call_id), result if error is None else error
        content = given = _to_content(value, tree.runs[call.run_id])
        if call.delivery is None:
            if error is None:
                _check_result(call, result)
            content = await self._result(tree, call_id, value)
        elif call.delivery.is_filtered:  # its original is not kept, so this passes for a repeat
            content = call.delivery.content
        delivery = ToolDelivered(call_id, content, error is not None, self._by, content != given)
        return commands.resolve(tree, delivery)

    async def reconcile(
        self, call_id: str, outcome: Happened | NotHappened, tree: Tree
    ) -> list[Payload]:
        # If the command is checked again, it is still about the attempt that it first saw.
        self._attempt = self._attempt or commands.find_call(tree, call_id).attempts
        content = None
        if isinstance(outcome, Happened):
            _check_result(commands.find_call(tree, call_id), outcome.result)
            # An operator with no code at hand must be able to settle a write, in their own words.
            content = await self._result(tree, call_id, outcome.result, needs_hook=False)
        return commands.reconcile(tree, call_id, content, attempt=self._attempt, by=self._by)

    async def steer(self, run_id: str, input: Input, key: str | None, tree: Tree) -> list[Payload]:
        run = tree.runs[run_id]
        given = messages = submission.to_messages(run.agent, input)
        submission.check_from_user(given)
        if not commands.takes_message(tree, run_id, key):
            return []
        hooks = self._hooks(tree, run, "on_input", required=True)
        if hooks and (hook := hooks.runtime_of(run).hooks.on_input):
            messages = self._filtered_input = self._filtered_input or (
                await hook_calls.filter_input(hook, hooks.context(run), run.agent, given)
            )
            submission.check_from_user(messages)
        stored = MessageStored(messages, tree.now, key, is_filtered=messages != given)
        return commands.steer(tree, run_id, stored, self._by)

    async def _result(
        self, tree: Tree, call_id: str, value: object, *, needs_hook: bool = True
    ) -> Content:
        call = commands.find_call(tree, call_id)
        run = tree.runs[call.run_id]
        content = _to_content(value, run)
        hooks = self._hooks(tree, run, "on_result", required=needs_hook)
        if hooks is None or not any(hooks.covering("on_result")):
            return content
        if self._filtered_result is None:
            try:
                await hooks.run_missing_setups()
                self._filtered_result = await hooks.filter_result(call.tool_name, content)
            except Refused:
                raise
            except Exception as error:
                raise hook_calls.failure(run.id, "on_result", error) from None
        return self._filtered_result

    def _hooks(self, tree: Tree, run: RunState, name: str, *, required: bool) -> RunHooks | None:
        """Our Agent's hooks. If the Run has a `required` one that we lack, `config_mismatch`."""
        runtime = self._runtime
        hooks = RunHooks(runtime, tree, run, {}) if runtime else None
        for owner in tree.path_to_root(run) if required else ():
            is_known = runtime and runtime.reaches(tree, owner)
            has_it = is_known and hooks and getattr(hooks.runtime_of(owner).hooks, name)
            if name in owner.agent.hooks and not has_it:
                raise PurraError(
                    "config_mismatch",
                    f"Run {tree.id} has the hook {name}, which must see this text first. Take a "
                    "handle from an Agent that has it, with resume.",
                )
        return hooks

    def _check_arguments(self, tree: Tree, call: Call, arguments: dict[str, Any]) -> None:
        """Against the stored schema, and against the tool's own types if we have its code."""
        if call.tool is None:
            return  # it was refused, so it is not pending
        runtime, run = self._runtime, tree.runs[call.run_id]
        tools = runtime.for_run(tree, run).tools if runtime and runtime.reaches(tree, run) else {}
        try:
            schema_check(call.tool_name, call.tool.parameters)(arguments)
            if tool := tools.get(call.tool_name):
                tool._bind(submission.amended_arguments(arguments, run.agent.limits))  # a copy
        except Exception as error:  # a type's own validator can raise anything
            message = f"The arguments do not fit the tool {call.tool_name}: {error!s:.2000}"
            raise invalid(message) from None


def _to_content(value: object, run: RunState) -> Content:
    return to_content(
        typed_json.for_a_workflow(value) if run.agent.is_workflow else value, run.agent
    )


def _check_result(call: Call, result: object) -> None:
    """A decision is final, so a workflow must not be given a result that it cannot use."""
    schema = call.tool.result_schema if call.tool and not call.undoes else None
    if schema is None:
        return None
    check = schema_check(call.tool_name, schema)
    # It may be given as JSON text, as it is on the command line.
    for value in readings(result)[::-1] if isinstance(result, str) else [result]:
        try:
            return check(jsontext.decode(jsontext.encode(typed_json.to_data(value, strict=True))))
        except (TypeError, ValueError, RecursionError) as error:
            problem = f"{error!s:.2000}"
    raise invalid(
        f"The result does not fit the return type of the tool {call.tool_name}: {problem}"
    )
