"""The code that performs each kind of activity. Start with `table.py`."""
