"""The hook `setup`, which runs once under each driver, just before a Run's first work there.

What it returns is alive only in that process. The journal has just its instructions, its quotas,
and a description of its model, whose limits then apply. If it raises, the Run sleeps and tries
again.
"""

from collections.abc import Container

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import waits
from purra.core.machine.state import Activity, Changes, RunState, Tree, Wait
from purra.core.values.config import AgentSpec

_SETUP = "setup"
_LONGEST_SLEEP_S = 60

# Decisions


def before_work(tree: Tree, run: RunState, set_up: Container[str]) -> list[Payload] | None:
    """The events that run `setup` for this Run, after its ancestors', whose `deps` it inherits.

    They are already wrapped. An empty list means that it must wait, and None that it may work.
    """
    for it in reversed(list(tree.path_to_root(run))):
        if _SETUP not in it.agent.hooks:
            continue
        if _SETUP in it.activities or _key(it) in tree.waits:
            return []
        if it.setup is None or it.id not in set_up:
            return [tree.wrap(it.id, private.SetupStarted())]
    return None


def is_failing(tree: Tree) -> bool:
    return any(run.setup_failures and not run.stop for run in tree.active.values())


def _key(run: RunState) -> str:
    return f"setup {run.id}"


# Changes


def set_agent(tree: Tree, run: RunState, agent: AgentSpec) -> None:
    """Go on under this Agent, with what `setup` has put in place of its model and instructions."""
    former, run.agent_before_setup = run.agent, agent
    if _SETUP not in agent.hooks:
        run.setup_failures = 0
        waits.end(tree, _key(run))
    elif run.setup:
        if run.setup.instructions is not None:
            agent = replace(agent, instructions=run.setup.instructions)
        if run.setup.models:
            agent = agent.with_models(run.setup.models)
    run.agent = agent
    run.program.reconfigure(tree, run, former)


def _started(tree: Tree, run: RunState, event: private.SetupStarted) -> None:
    run.activities[_SETUP] = Activity(_SETUP)


def _completed(tree: Tree, run: RunState, event: private.SetupCompleted) -> None:
    """It is no progress, so it does not reset the count of crashes."""
    run.activities.pop(_SETUP, None)
    if run.setup_failures:
        run.setup_failures = 0
        tree.revision += 1  # it is no longer blocked
    has_new_models = run.setup is None or run.setup.models != event.models
    run.setup = replace(run.setup or event, models=event.models, quotas=event.quotas)
    tree.uses_quotas = tree.uses_quotas or bool(event.quotas)
    if has_new_models:
        set_agent(tree, run, run.agent_before_setup or run.agent)


def _failed(tree: Tree, run: RunState, event: private.SetupFailed) -> None:
    run.activities.pop(_SETUP, None)
    due_at = tree.now + min(2 ** min(run.setup_failures, 30), _LONGEST_SLEEP_S)
    run.setup_failures += 1
    resumed = (private.SetupResumed(),)
    waits.begin(tree, Wait(_key(run), run.id, None, due_at, resumed, is_sleep=True))


def _resumed(tree: Tree, run: RunState, event: private.SetupResumed) -> None:
    waits.end(tree, _key(run))


CHANGES: Changes = {
    private.SetupStarted: _started,
    private.SetupCompleted: _completed,
    private.SetupFailed: _failed,
    private.SetupResumed: _resumed,
}
