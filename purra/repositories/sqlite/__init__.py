"""The SQLite store: one file, which any number of processes on one machine may share."""

from purra.repositories.sqlite.repository import SqliteRepository

__all__ = ["SqliteRepository"]
