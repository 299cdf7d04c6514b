"""Real worker processes, killed at random. `python -m tests.chaos --help` runs it at any size."""
