"""The PostgreSQL store, which processes on any number of machines may share."""

from purra.process.extras import extra

with extra("postgres"):
    from purra.repositories.postgres.repository import PostgresRepository

__all__ = ["PostgresRepository"]
