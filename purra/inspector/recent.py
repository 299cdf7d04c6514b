"""A cache of limited size."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(cache: dict[Key, Value], key: Key, value: Value, *, most: int) -> Value:
    """Store the value, and beyond `most`, forget the one that was stored longest ago."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
    return value
