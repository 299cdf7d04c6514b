"""The in-memory store, which lasts as long as its process."""

from purra.repositories.memory.repository import MemoryRepository

__all__ = ["MemoryRepository"]
