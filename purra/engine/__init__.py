"""Everything that does I/O for a Run: driving it, reading it, and finding Runs to drive.

Start with `driver.py`. `docs/architecture.md` says what each of the other modules is for.
"""
