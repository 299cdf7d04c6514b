"""Workflows: Runs whose work is asked for by the host's own function.

`program.py` has the theory of operation.
"""
