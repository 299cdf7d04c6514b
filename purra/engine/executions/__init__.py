"""Runs a workflow's function: `execution.py` trades steps with it, and `tasks.py` watches it."""
