"""`POST /ag-ui`: a session as a thread of the AG-UI protocol, version 1.0.

`handler.py` takes what is new in a request into the store. `follower.py` then reads the thread's
latest journal, `turns.py` says what each event does to the thread's messages, and `client_copy.py`
makes the frames that bring the client's copy of them up to date. `docs/ag-ui.md` has the contract.
"""
