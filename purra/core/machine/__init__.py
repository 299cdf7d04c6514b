"""The state machine: `apply` adds an event to a Run's state, and `decide` says what comes next.

Start with the theory of operation in `decide.py`, and then read `state.py`.

A feature's module holds both of its halves: the functions that decide when its events happen, and a
`CHANGES` table that says how each changes the state. Only the events that create a Run are applied
elsewhere, in `apply.py`. The features here serve any program. Those that need a model are in
`agent_loop/`.
"""
