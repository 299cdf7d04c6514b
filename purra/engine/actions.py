"""Starting the action that each committed event announces."""

from contextvars import Context

from purra.core.payloads import Payload, ToolStarted
from purra.core.records import ModelStarted, ToolChecking
from purra.core.state import RunState, Tree
from purra.engine.jobs import Jobs
from purra.engine.kit import Kit
from purra.engine.model_call import ModelCall
from purra.engine.tool_call import ToolRun


def start(
    jobs: Jobs, kit: Kit, tree: Tree, run: RunState, event: Payload, context: Context | None
) -> None:
    if type(event) is ModelStarted:
        model = ModelCall(kit, tree, run)
        jobs.start(run.id, model.perform, model.failed, context)
    elif type(event) is ToolStarted:
        call = tree.calls[event.call_id]
        tool = ToolRun(kit, run, call)
        jobs.start(run.id, tool.perform, tool.failed, context, writes=call.writes)
    elif type(event) is ToolChecking:
        tool = ToolRun(kit, run, tree.calls[event.call_id])
        jobs.start(run.id, tool.check, tool.check_failed, context)
