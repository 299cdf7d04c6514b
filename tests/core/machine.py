"""Steps the state machine by hand, with plain values: no event loop, store, model or clock."""

import json

from purra import Budgets, Message, ModelCapabilities, Usage
from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import KINDS
from purra.core.machine.apply import apply
from purra.core.machine.deadlines import pass_time
from purra.core.machine.decide import decide
from purra.core.machine.state import Tree
from purra.core.values.config import AgentSpec, Grant, ToolEntry

MODEL = ModelCapabilities("model")
TOOLS = (
    ToolEntry("look", "", {}, "read"),
    ToolEntry("pay", "", {}, "write"),
    ToolEntry("refund", "", {}, "confirm"),
    ToolEntry("ask", "", {}, "input"),
    ToolEntry("helper", "", {}, "agent", child=Grant(0)),
)
USAGE = Usage(input_tokens=10, generation_tokens=5)
UNLIMITED = Budgets(None)


def checked(call_id, tool, key=None, **arguments):
    return private.CheckedCall(call_id, tool, json.dumps(arguments), key=key)


class Machine:
    """A new Run, `r`, with every event that is applied to it kept in `journal`."""

    def __init__(self, budgets=UNLIMITED, planning_mode="auto", model=MODEL, **options):
        agent = AgentSpec("agent", model, "model_live", tools=TOOLS, **options)
        request = private.RunRequest((Message("user", "go"),), budgets, planning_mode=planning_mode)
        self.tree, self.journal = Tree("r"), []
        self.apply(public.RunStarted("agent", None), private.RunConfigured((agent,), request))

    @property
    def run(self):
        return self.tree.root

    def apply(self, *events, run="r"):
        for event in events:
            self.journal.append(self.tree.wrap(run, event))
            apply(self.tree, self.journal[-1])

    def step(self, *events, run="r", **options):
        """Apply the events, then decide as a driver does. Returns the names of what was decided."""
        self.apply(*events, run=run)
        start = len(self.journal)
        while decided := decide(self.tree, **options):
            self.apply(*decided)
            assert len(self.journal) < start + 100, "it is going in circles"
        return [_name(event) for event in self.journal[start:]]

    def reply(self, *calls, text="", run="r", **options):
        """Settle the model call of that Run, which is first started if need be."""
        if not self.tree.runs[run].activities:
            self.step()
        attempt = self.tree.runs[run].activities["model call"].number
        return self.step(private.ModelCompleted(attempt, text, calls, USAGE), run=run, **options)

    def returns(self, call_id, content="ok"):
        call = self.tree.calls[call_id]
        return self.step(*call.success_events(content), run=call.run_id)

    def command(self, command, *args, **options):
        return self.step(*command(self.tree, *args, **options))

    def crash(self):
        """What a new owner does."""
        busy = [run.id for run in self.tree.active.values() if run.busy]
        self.apply(private.RunRecovered())
        return self.step(*(self.tree.wrap(id, private.RunInterrupted()) for id in busy))

    def clock(self, *, now=0.0, driven_s=0.0):
        pass_time(self.tree, now, driven_s)

    def last(self, kind):
        return next(event for event in reversed(self.journal) if type(event) is kind)


def _name(event):
    """Such as "tool.started a", "run.stopping canceled" or "r.h: model.started"."""
    if type(event) is private.ChildEvent:
        return f"{event.child_run_id}: {_name(event.event)}"
    details = [getattr(event, field, None) for field in ("call_id", "code")]
    return " ".join([KINDS[type(event)], *filter(None, details)])
