"""Histories in which each root Run is a workflow's. They have seeds of their own.

    python -m tests.simulation --workflows --seed 7

The processes, the store, the tools, the hosts and the faults are those of the package above.

| File          | Its job                                                           |
|---------------|-------------------------------------------------------------------|
| `world.py`    | puts these parts in place of an Agent's, and builds the Workflow  |
| `scenario.py` | chooses each Run's outline: a tree of steps and of control flow   |
| `function.py` | the workflow's function, which follows that, and what it is given |
| `releases.py` | deploys that change the function, and which of them fit a Run     |
| `store.py`    | gives names to the steps in the journals                          |
| `checks.py`   | which of the other checks apply, and why a workflow may end       |
| `replays.py`  | checks of what the function was given, and of changed functions   |
| `steps.py`    | checks of the steps that ran, undos among them                    |

A step is named like `r0/3`. If the function asks for it again, in a loop or a retry, the later
calls are `r0/3+1` and up. The calls of a `flow.undo` are `r0/undo0` and up.
"""
