"""What a performer is given to work with."""

from typing import Any

from msgspec import Struct

from purra.core.machine.state import RunState, Tree
from purra.engine.activities.model_tasks import ModelTasks
from purra.engine.activities.thread_reservation import ThreadReservation
from purra.engine.executions.execution import Execution
from purra.engine.hook_calls import RunHooks
from purra.engine.lease import HeldLease
from purra.engine.runtime import AgentRuntime
from purra.hooks import Setup
from purra.repositories.protocol import RunRepository


class Assignment(Struct, frozen=True):
    """One announced activity. A performer may read `tree` and `run`, but never changes them."""

    # The Agent of the Run that the activity belongs to.
    runtime: AgentRuntime
    tree: Tree
    run: RunState[Any]
    # The committed event, of the kind that `PERFORMERS` maps to this performer.
    announcement: Any

    # These belong to the driver, and are shared by its performers.
    repository: RunRepository
    lease: HeldLease
    thread: ThreadReservation
    # By Run id, the model tasks of that Run's latest host activity.
    model_tasks: dict[str, ModelTasks]
    # The root's Agent, and by Run id, what each `setup` has returned.
    root_runtime: AgentRuntime
    setups: dict[str, Setup]
    # By Run id, a workflow's function, once it is in memory.
    executions: dict[str, Execution]

    @property
    def hooks(self) -> RunHooks:
        return RunHooks(self.root_runtime, self.tree, self.run, self.setups)
