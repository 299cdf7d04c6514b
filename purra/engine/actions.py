"""Starting the action that each committed event announces."""

from purra.core.payloads import Payload, ToolStarted
from purra.core.records import ModelStarted, ToolChecking
from purra.core.state import Tree
from purra.engine.jobs import Jobs
from purra.engine.kit import Kit
from purra.engine.model_call import ModelCall
from purra.engine.tool_call import ToolRun


def start(jobs: Jobs, kit: Kit, tree: Tree, events: list[Payload]) -> None:
    run = tree.root
    for event in events:
        if type(event) is ModelStarted:
            model = ModelCall(kit, tree, run)
            jobs.start(run.id, model.perform, model.failed, writes=False)
        elif type(event) is ToolStarted:
            call = tree.calls[event.call_id]
            tool = ToolRun(kit, run, call)
            jobs.start(run.id, tool.perform, tool.failed, writes=call.writes)
        elif type(event) is ToolChecking:
            tool = ToolRun(kit, run, tree.calls[event.call_id])
            jobs.start(run.id, tool.check, tool.check_failed, writes=False)
