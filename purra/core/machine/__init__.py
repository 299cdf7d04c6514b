"""The state machine: `apply` adds an event to a Run's state, and `decide` says what comes next.

Start with the theory of operation in `decide.py`, and then read `state.py`.

Each feature has one module, which holds both of its halves: a `CHANGES` table that says how its
events change the state, and the functions that decide when those events happen. The features here
serve any program. Those that need a model are in `agent_loop/`.
"""
