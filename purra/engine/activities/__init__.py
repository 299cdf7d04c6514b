"""The code that performs each kind of activity. Start with the table in `performers.py`."""
