"""Values and pure functions: no I/O, no clock and no asyncio."""
