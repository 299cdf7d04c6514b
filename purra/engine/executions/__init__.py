"""Runs a workflow's function: `execution.py` trades steps with it, and `tasks.py` watches it.

`origins.py` and `failures.py` gather what a retry needs to know.
"""
