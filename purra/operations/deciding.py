"""Helpers for an operator's decisions: attaching the Agent's hooks, and parsing arguments."""

from typing import Any

from purra.core.machine import commands
from purra.core.values import jsontext
from purra.core.values.errors import invalid
from purra.engine import adoption, journals
from purra.run import Run
from purra.run.root import RootHandle
from purra.runner import Runner


async def with_code(runner: Runner[Any], run: Run[Any]) -> Run[Any]:
    """A handle that has the Agent's hooks and tools, but drives nothing.

    Raises `config_mismatch` unless the Agent could drive the Run, so no other's hook can stand in.
    """
    root = RootHandle(run._root.repository, run._root.id, runner._runtime)
    adoption.check_can_drive(runner._runtime, await root.load())
    return Run(root, None if run.id == root.id else run.id)


async def check_can_replay(workflow: Runner[Any], run_id: str) -> None:
    """Raise `workflow_changed` now, though a Run that waits or sleeps would not be replayed yet."""
    tree = await journals.load(workflow.repository, run_id)
    if not (tree.root.stop or tree.root.ending):  # ending a Run takes none of its code
        await adoption.check_would_drive(workflow._runtime, tree)


async def filtered_calls(run: Run[Any]) -> set[str]:
    """The ids of the pending calls whose result `on_result` must see."""
    tree = await run._root.load()
    return {
        wait.key
        for wait in tree.waits.values()
        if wait.pending and tree.has_hook(tree.runs[wait.run_id], "on_result")
    }


async def has_message(run: Run[Any], key: str) -> bool:
    """Whether the Run has been steered with this key."""
    return key in (await run._root.load()).message_keys


async def is_decided(run: Run[Any], call_id: str, kind: str) -> bool:
    """Whether a decision of this kind, if it is taken at all, would only repeat an earlier one."""
    tree = await run._root.load()
    if kind == "external":  # a result is taken even before the call is pending
        return call_id in tree.calls and tree.calls[call_id].delivery is not None
    return not any(item.call_id == call_id for item in tree.pending)


async def end_expired(run: Run[Any]) -> None:
    """Record the expiry of each pending item whose time has come, unless somebody has."""
    await run._root.command(commands.nothing)


def read_arguments(what: str, text: str) -> dict[str, Any]:
    """A call's arguments, from JSON. Raises `invalid_argument`, which says `what` was wrong."""
    try:
        arguments = jsontext.decode(text)
    except ValueError as error:
        raise invalid(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(arguments, dict):  # null would approve the call as it was asked
        raise invalid(f"{what} must be a JSON object, with all of the call's arguments.")
    return arguments
