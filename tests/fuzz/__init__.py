"""Seeded fuzzers for our own parsers: `python -m tests.fuzz NAME --seconds N`."""
