import os
import signal
from collections.abc import Iterator

import pytest

from examples import local_model as llama
from tests.components import unavailable
from tests.servers import Postgres, empty_tables

pytest_plugins = ["tests.clock", "tests.scheduling"]

# A shell's background job ignores Ctrl-C, and so would each command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def local_model() -> Iterator[str]:
    """The base URL of a real model on loopback. PURRA_TEST_MODEL_URL reuses a running one.

    A run starts one server at most, since `tests/scheduling.py` gives its users to one worker.
    The server exits when that worker does, even if the worker is killed.
    """
    if url := os.environ.get("PURRA_TEST_MODEL_URL"):
        yield url
        return
    if not llama.is_installed():
        unavailable("the local model is not installed; `make test` downloads it (700 MB)")
    with llama.serve() as url:
        yield url


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """A real server on loopback. A test that stops it must start it again."""
    if not Postgres.programs():
        unavailable("PostgreSQL is not installed; on Debian, run `apt-get install postgresql`")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_dsn(postgres: Postgres) -> Iterator[str]:
    """An empty database."""
    dsn = postgres.new_database()
    yield dsn
    postgres.recycle(dsn)


@pytest.fixture(scope="session")
def _shared_database(postgres):
    return postgres.new_database()


@pytest.fixture
def postgres_store(_shared_database):
    """The DSN of a store with no Runs. Its tables are reused, so a test must not alter them."""
    empty_tables(_shared_database, "purra", "runs", "segments", "specs", "quotas", "reservations")
    return _shared_database
