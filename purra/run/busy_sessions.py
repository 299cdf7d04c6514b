"""What a new message may do to its session's active Run: steer it, or interrupt it."""

from purra.core.journal.private_events import MessageStored, RunRequest, RunStopping
from purra.core.journal.public_events import Payload
from purra.core.machine import commands, submission
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.engine import sessions
from purra.repositories.abilities import has_queues
from purra.run import repeated_requests
from purra.run.root import RootHandle


class HeldByUndo(Exception):
    """An undo reads no message, and a user must not cut it short. The message waits its turn."""


async def steer(
    active: RootHandle, agent: AgentSpec, given: RunRequest, request: RunRequest, key: str | None
) -> bool:
    """Whether the Run took the message. If not, it has ended, or a repeat has got in first.

    `request` is the one that was `given`, after any `on_input`.
    """
    repository, tries, is_repeat = active.repository, 0, False
    submission.check_from_user(request.input)

    async def command(tree: Tree) -> list[Payload]:
        nonlocal tries, is_repeat
        _check_may_join(tree, agent, request)
        tries += 1
        if key and key in tree.message_keys:
            repeated_requests.check_is_the_same(tree, agent.name, given, key)
        elif key and tree.session and tries > 1:  # the store refuses a key that another Run has had
            is_repeat = bool(await sessions.find_message(repository, tree.session, key))
        stored = MessageStored(
            request.input, tree.now, key, is_session_key=bool(key), is_filtered=request.is_filtered
        )
        return [] if is_repeat else commands.steer(tree, tree.id, stored, None)

    try:
        await active.steer(command, key=key if has_queues(repository) else None)
    except PurraError as error:
        if error.code != "run_ended":
            raise
        await active.wait_for_end()
        return False
    return not is_repeat


async def interrupt(active: RootHandle, agent: AgentSpec, request: RunRequest) -> None:
    """Cancel the Run, and wait for its end."""

    def command(tree: Tree) -> list[Payload]:
        _check_binding(tree, agent, request)
        return commands.stop(tree, tree.id, RunStopping("canceled", by="a new message"))

    await active.command(command)
    await active.wait_for_end()


def _check_may_join(tree: Tree, agent: AgentSpec, request: RunRequest) -> None:
    _check_binding(tree, agent, request)
    if "on_input" in tree.root.agent.hooks and "on_input" not in agent.hooks:
        message = f"Run {tree.id} has the hook on_input, which this Agent lacks."
        raise PurraError("config_mismatch", message)
    submission.check_model_takes(tree.root.agent.model, request.input)
    its, ours = tree.root.request.allowed_tools, request.allowed_tools
    every = (tool.name for it in tree.agents for tool in it.tools)
    if ours is not None and not set(every if its is None else its) <= set(ours):
        message = f"Run {tree.id} may use tools that this message may not. Queue it instead."
        raise PurraError("session_conflict", message)


def _check_binding(tree: Tree, agent: AgentSpec, request: RunRequest) -> None:
    its = config.binding(tree.root.agent, tree.root.request.scope)
    if its != config.binding(agent, request.scope):
        raise PurraError(
            "session_conflict",
            f"The session's Run {tree.id} has another agent, scope or presentation. Keep those the "
            "same, or name a new session.",
        )
    if tree.undoing and not tree.root.ending:
        raise HeldByUndo
