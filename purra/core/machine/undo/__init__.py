"""Undos: Runs that take back an ended tree's writes.

`rules.py` says which writes an undo may take, and `program.py` takes them back.
"""
