"""A deterministic simulation of several processes that share one store.

The engine is the real one. Time, processes, threads, the network, the model provider and the
service that the tools write to are simulated, and one seed makes every choice.

    python -m tests.simulation --seed 7          print one history
    python -m tests.simulation --seeds 1000      check many
    python -m tests.simulation --workflows ...   the same, with workflows

| File            | Its job                                                              |
|-----------------|----------------------------------------------------------------------|
| `simulate.py`   | plays one history from start to end; read it first                   |
| `scenario.py`   | chooses the settings, the Runs, and what the model will ask for      |
| `features.py`   | adds the host's part: hooks, messages, forks, money, undos, deletes  |
| `world.py`      | holds what the parts of one history share                            |
| `loop.py`       | the event loop and its virtual clock                                 |
| `process.py`    | a process, which can be paused or killed, and its threads            |
| `patches.py`    | replaces the standard library's clocks, randomness and threads       |
| `store.py`      | the repository, and a record of each commit and lease                |
| `deletions.py`  | keeps what a deleted Run held, for the checks                        |
| `link.py`       | one process's connection to the store                                |
| `provider.py`   | the model provider and its bill                                      |
| `prices.py`     | its prices, and how it counts tokens                                 |
| `quotas.py`     | the quotas that `setup` gives                                        |
| `tools.py`      | the tools, and the ledger that they write to                         |
| `hooks.py`      | the hooks, and a record of what each said                            |
| `releases.py`   | the versions of the application, and which may drive a Run           |
| `agents.py`     | builds the Agent that each process runs                              |
| `services.py`   | what workers and hosts do                                            |
| `decisions.py`  | how a host approves, answers, resolves and reconciles                |
| `chat.py`       | how a host submits, steers and forks                                 |
| `undos.py`      | how a host undoes a Run, retries an undo, and deletes a Run          |
| `invocations.py`| how a host calls `invoke` under the same quotas                      |
| `races.py`      | aims those at an expiry, a timeout, the end of a Run, or each other  |
| `faults.py`     | the faults, and when they strike                                     |
| `checks/`       | what must hold afterwards, and the cases that the docs exclude       |
| `workflows/`    | histories of a Workflow, which have seeds of their own               |

To add a feature, let `features.py` choose it, give it to `agents.py` or `services.py`, and add a
function to `checks.CHECKS`. A new fault is one function in `faults.FAULTS`. Take every random
choice from `world.random`, and never iterate over a set.

A history shows a retry of `r0` as `r0'`. Forks are `r100` and up, the inputs of edits `r200` and
up, and the messages of `run.steer` are `m1` and up. Undos, and their retries, are `u0` and up.
"""
