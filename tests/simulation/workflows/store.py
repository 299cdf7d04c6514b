"""The store's record, with names for a workflow's steps."""

import json
from dataclasses import replace

from purra.engine.journals import load
from tests.simulation.features import add_undo_call
from tests.simulation.scenario import Call, root_of
from tests.simulation.store import Store, argument_in, finish
from tests.simulation.workflows.function import GUARD
from tests.simulation.workflows.releases import History
from tests.simulation.workflows.scenario import step_of


class WorkflowStore(Store):
    """It adds to each request in an entry the name of its `step`, if that can be told."""

    def __init__(self, world):
        super().__init__(world)
        # By call id. A request that a retry answers with an earlier step never has a call.
        self._requests = {}

    def call_name(self, run_id, call_id):
        is_sleep = call_id.startswith("step-")
        return f"{self.names[run_id]}/{call_id}" if is_sleep else super().call_name(run_id, call_id)

    def _new_custody(self, release):
        return History(release)

    def _learn_custody(self, custody, entry):
        if entry.kind == "run.continued":  # no event says how far back a retry has gone
            state = finish(load(self.repository, entry.run_id)).root.program
            entry.data["kept"] = [it is not None for it in state.steps]
            entry.data["has ended"] = state.ending is not None
        custody.note(entry)

    def _learn_messages(self, entry):
        if entry.kind == "run.configured":
            self.messages.setdefault(entry.run, [entry])

    def _learn_names(self, run_id, run, event):
        for request in event.get("asked", ()):
            request["step"] = self._step_in(request)
            self._requests[request.get("call_id")] = request
        call_id, is_undo = event.get("call_id"), self._world.scenario.is_undo(run)
        if call_id and call_id not in self.names and not is_undo:
            if call_id.startswith("undo"):
                self._name_undo_call(run, call_id)
            elif call_id in self._requests:
                self._name_call(call_id, self._requests[call_id])
        super()._learn_names(run_id, run, event)
        if str(event.get("content")).startswith('"['):  # a workflow quotes text that reads as JSON
            event["content"] = json.loads(event["content"])
        if event["kind"] == "child.started":
            self.names[event["child_run_id"]] = step_of(self.names[event["child_run_id"]])

    def _step_in(self, request):
        steps = self._world.scenario.steps
        if "arguments" in request:
            argument = argument_in(json.loads(request["arguments"]))
            return argument.rpartition("~")[2]
        if request["method"] == "sleep":
            seconds = request.get("seconds", 0)
            sleeps = (it for it in steps.values() if it.kind == "sleep")
            return next(it.name for it in sleeps if 0 <= seconds - it.seconds < 0.0009)
        name = request.get("name", "").removesuffix(GUARD)
        return name if name in steps else None

    def _name_call(self, call_id, request):
        """A step that is tried again mostly goes well."""
        world, name = self._world, request["step"]
        if tries := sum(step_of(it) == name for it in self.arguments):
            first, name = world.scenario.calls[name], f"{name}+{tries}"
            odds = {"approve": world.chance(0.85), "refused": first.refused and world.chance(0.3)}
            world.scenario.calls[name] = replace(first, name=name, **odds)
        self.names[call_id], self.arguments[name] = name, json.loads(request["arguments"])

    def _name_undo_call(self, run, call_id):
        """It takes a write back, or else hands an agent's writes to a child."""
        world, calls = self._world, self._world.scenario.calls
        number = sum(it.startswith(root_of(run)) and "undo" in it for it in calls)
        name = self.names[call_id] = f"{run}/undo{number}"
        kind, write_id, *_ = call_id.split("-")
        if kind == "undo":
            add_undo_call(world.scenario, world.random, name, calls[self.names[write_id]])
            world.log(f"{name} is to undo {self.names[write_id]}", world.outside)
        else:
            calls[name] = Call(name, "sub-agent")
