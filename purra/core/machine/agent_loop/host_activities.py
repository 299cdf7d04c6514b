"""Host activities, and the model tasks that they ask for.

A host activity runs between model calls: it gathers context, compacts the conversation or makes a
plan. It cannot call the model itself. It asks for a model task, and the loop makes that call, so
that the call is journalled, budgeted and retried like any other.

An interrupted host activity starts again from the top. The replies to its tasks are kept until it
has finished, so that they are not paid for twice.
"""

from purra.core.journal import private_events as private
from purra.core.machine.agent_loop import retries
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Activity, Changes, Tree

# A Run has at most one of each, so these serve as their keys.
HOST_ACTIVITY = "host activity"
MODEL_TASK = "model task"


class ModelTaskActivity(Activity, kw_only=True):
    """`task.requested` announces it, and `model.completed` or `task.failed` settles it."""

    request: private.TaskRequested

    def interrupt(self, tree: Tree, run: AgentRunState) -> None:
        super().interrupt(tree, run)
        # A failure that it would give up on is the task's, and must not be taken for the loop's.
        if not retries.try_again(tree, run, self.request.tokens):
            run.program.failure = None


def current_task(run: AgentRunState) -> private.TaskRequested | None:
    task = run.activities.get(MODEL_TASK)
    return task.request if type(task) is ModelTaskActivity else None


# Changes


def announce(tree: Tree, run: AgentRunState, event: object) -> None:
    run.activities[HOST_ACTIVITY] = Activity(HOST_ACTIVITY)


def settle(tree: Tree, run: AgentRunState) -> None:
    run.activities.pop(HOST_ACTIVITY, None)
    run.program.task_replies = {}
    tree.crashes = 0


def settle_task(run: AgentRunState, task: private.TaskRequested, reply: str) -> None:
    del run.activities[MODEL_TASK]
    run.program.task_replies[task.key] = reply


def _task_requested(tree: Tree, run: AgentRunState, event: private.TaskRequested) -> None:
    run.activities[MODEL_TASK] = ModelTaskActivity(MODEL_TASK, request=event)


def _task_failed(tree: Tree, run: AgentRunState, event: private.TaskFailed) -> None:
    run.activities.pop(MODEL_TASK, None)
    retries.note_failed_task(tree, run)


CHANGES: Changes = {private.TaskRequested: _task_requested, private.TaskFailed: _task_failed}
